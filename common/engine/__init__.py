"""The engine: scheduling and block accounting, on the host and without torch."""
