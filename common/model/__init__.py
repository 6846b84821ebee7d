"""The model: checkpoints, the decoder and the runner that executes a step."""
