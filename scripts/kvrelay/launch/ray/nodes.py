"""Chooses a node for each worker."""

from collections import Counter
from collections.abc import Mapping, Sequence


def spread(needs: Sequence[int], free: Mapping[str, int]) -> list[str] | None:
    """A node for each worker, given the GPUs or CPUs that it needs, or None if they do not fit.

    The largest workers are placed first, each on the node with the fewest workers so far.
    """
    for pack in (False, True):
        left, taken = dict(free), Counter[str]()
        chosen = [""] * len(needs)
        for index in sorted(range(len(needs)), key=lambda i: -needs[i]):
            fitting = [node for node in left if left[node] >= needs[index]]
            if not fitting:
                break
            # Spreading can leave gaps too small for the rest. Then the tightest fit is tried.
            node = min(fitting, key=lambda n: (left[n], 0) if pack else (taken[n], -left[n]))
            chosen[index] = node
            left[node] -= needs[index]
            taken[node] += 1
        else:
            return chosen
    return None
