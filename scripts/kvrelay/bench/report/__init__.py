"""Shows a result as tables and plots."""
