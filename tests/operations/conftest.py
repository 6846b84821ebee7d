from operations.interpreter import quick_interpreter  # noqa: F401
