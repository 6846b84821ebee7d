"""The one place where kernels are launched, so that a test can record every launch."""

import threading
from typing import Any

import numpy as np
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# The interpreter keeps the running program's index in a global, and KV links launch from threads.
_INTERPRETER_LOCK = threading.Lock()


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Start a kernel on the current stream. Call it as `launch.launch`, which can be patched."""
    if INTERPRETED:
        # The kernels rely on wrapping integers and on infinities, of which numpy would warn.
        with _INTERPRETER_LOCK, np.errstate(all="ignore"):
            kernel[grid](*args, **kwargs)
    else:
        kernel[grid](*args, **kwargs)
