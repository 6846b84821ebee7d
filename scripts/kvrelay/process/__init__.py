"""Logging, imports and exit for all of kvrelay's processes, and the proxy's main function."""
