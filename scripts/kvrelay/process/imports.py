"""Faster imports of torch and transformers, which take most of start-up.

They change the whole interpreter's state, so only kvrelay's own processes use them.
"""

import gc
import importlib
import os
import sys


def import_transformers_alone() -> None:
    """Imports transformers with torch hidden, since configs and tokenizers need no torch.

    transformers looks for torch once, so this process can never build one of its models.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it warns that torch is absent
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
