"""What one request is sure of on a worker. The proxy and the scheduler apply the same rule."""

MOST_SLOTS = 8
SLOT_PARTS = 16  # so it takes at least this many requests to fill a worker
POOL_PARTS = 4


def fair_slots(max_running: int) -> int:
    return max(1, min(MOST_SLOTS, max_running // SLOT_PARTS))


def fair_tokens(pool_tokens: int) -> int:
    """The context of those sequences together. A request's first sequence may have any length."""
    return pool_tokens // POOL_PARTS
