"""Sends a load to an OpenAI-compatible server, and times the answers."""
