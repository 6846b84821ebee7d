"""The ways in which models write reasoning and tool calls. `registry` lists them."""
