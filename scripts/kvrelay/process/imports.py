"""Quicker imports of the two libraries that take most of a start. For our own processes only."""

import gc
import importlib
import os
import sys


def import_transformers_alone() -> None:
    """Configs and tokenizers need no torch, which transformers would load with much of its own.

    transformers looks for torch once, so this process can never build one of its models.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        _import_uncollected("transformers")
    finally:
        del sys.modules["torch"]


def import_torch() -> None:
    _import_uncollected("torch")


def _import_uncollected(name: str) -> None:
    """An import makes many objects and little garbage, so collections during it are wasted."""
    gc.disable()
    try:
        importlib.import_module(name)
        gc.freeze()
    finally:
        gc.enable()
