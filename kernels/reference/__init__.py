"""Plain PyTorch operations: the test oracle and the fallback."""
