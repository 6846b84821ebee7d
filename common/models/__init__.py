"""What a model computes: its spec, its layers and the families that it comes from."""
