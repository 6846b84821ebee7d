"""Servers in front of a scripted backend, and clients for them."""
