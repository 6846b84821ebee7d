"""What one request is sure of on a worker. The proxy and the scheduler apply the same rule."""

MOST_SLOTS, USUAL_SLOTS = 8, 4
SLOT_PARTS = 16  # so it takes this many big requests to fill a worker of a usual size
PARTS = 4


def fair_slots(max_running: int) -> int:
    wanted = min(MOST_SLOTS, max(USUAL_SLOTS, max_running // SLOT_PARTS))
    return max(1, min(wanted, max_running // PARTS))


def fair_tokens(pool_tokens: int) -> int:
    """The context of those sequences together. A request's first sequence may have any length."""
    return pool_tokens // PARTS
