"""Links that carry KV blocks from one worker to another."""
