"""The proxy: OpenAI's HTTP API in front of the workers."""
