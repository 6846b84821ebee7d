"""Inputs for kernels, and ways to run and inspect them with no GPU."""
