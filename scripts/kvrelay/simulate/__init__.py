"""Estimates a cluster's latencies by running its real control plane in virtual time."""
