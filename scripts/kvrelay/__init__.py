"""An LLM server with prefill and decode on separate workers."""
