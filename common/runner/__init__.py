"""Steps on a device: rows, staging, streams, pool size, warm-up and sampling."""
