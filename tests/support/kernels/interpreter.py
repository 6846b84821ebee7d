"""Fixtures that make Triton's interpreter quicker, and more like a GPU."""

import dataclasses
import sys

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    interpreter = sys.modules.get("triton.runtime.interpreter")
    if interpreter is None:
        return
    # Each integer operation is repeated in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(
        builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
    )

    # Each call from one kernel function to another patches the whole language again. Once in a
    # launch is enough for all the functions of a module.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def dot_treats_rows_alike(monkeypatch):
    """The interpreter's `tl.dot` calls BLAS, which rounds a row according to its place."""

    def matmul(a, b, dtype):
        return np.einsum("mk,kn->mn", a.astype(dtype), b.astype(dtype))

    monkeypatch.setattr(np, "matmul", matmul)
