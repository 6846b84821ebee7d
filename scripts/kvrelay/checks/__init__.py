"""Measurements of kvrelay's own parts against their limits."""
