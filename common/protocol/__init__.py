"""What travels between the proxy and the workers."""
