"""Tensor parallelism: a worker as a leader and its followers, and KV links between any sizes."""
