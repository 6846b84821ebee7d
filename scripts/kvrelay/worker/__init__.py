"""The main functions of a worker's processes: rank 0, its leader, and the follower ranks."""
