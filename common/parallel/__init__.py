"""Tensor parallelism: a worker's leader (rank 0), its followers and their collectives."""
