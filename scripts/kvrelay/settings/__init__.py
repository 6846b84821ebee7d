"""Flags, and the settings that they become."""
