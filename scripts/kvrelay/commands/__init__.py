"""The subcommands of `kvrelay`."""
