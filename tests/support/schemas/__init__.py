"""Schemas as clients generate them, and random answers under their grammars."""
