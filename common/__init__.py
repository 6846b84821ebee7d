"""What the proxy and the worker roles share."""
