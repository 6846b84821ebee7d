"""Finding, checking and reading a checkpoint."""
