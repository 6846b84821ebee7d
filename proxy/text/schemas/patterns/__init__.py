"""Reads the regular expressions of JSON Schema, and rewrites them in llguidance's dialect."""
