"""The bodies of a worker's processes: its leader and its followers."""
