"""The C core and its bindings."""
