"""What every process shares, and the body of the proxy's."""
