"""Starts a cluster's processes, on this host or through Ray, and replaces those that are lost."""
