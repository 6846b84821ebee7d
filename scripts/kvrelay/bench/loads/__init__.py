"""What a benchmark sends, and when."""
