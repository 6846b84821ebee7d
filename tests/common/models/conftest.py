from support.kernels.interpreter import dot_treats_rows_alike, quick_interpreter  # noqa: F401
