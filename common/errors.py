"""The error that a user's settings or files can cause."""


class ConfigError(Exception):
    """A setting or a checkpoint that cannot work. The message is whole and meant for the user."""
