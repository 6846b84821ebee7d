"""Reads a checkpoint's config.json, in transformers' terms."""
