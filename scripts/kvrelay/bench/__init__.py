"""Load generation and latency measurement."""
