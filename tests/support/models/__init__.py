"""Tiny checkpoints, and ways to load and drive them."""
