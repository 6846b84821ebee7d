"""Block keys: a chained SHA-256 over token ids, the same in every process."""

import struct
from hashlib import sha256


def chained_keys(
    previous: bytes | None, tokens: list[int], block_size: int, salt: str | None
) -> list[bytes]:
    """The keys of the full blocks of `tokens`, which follow the block with key `previous`."""
    key, keys = previous or _root(salt), []
    pack = struct.Struct(f"<{block_size}I").pack
    for stop in range(block_size, len(tokens) + 1, block_size):
        key = sha256(key + pack(*tokens[stop - block_size : stop])).digest()
        keys.append(key)
    return keys


def block_keys(tokens: list[int], block_size: int, salt: str | None) -> list[bytes]:
    """The keys of all full blocks."""
    return chained_keys(None, tokens, block_size, salt)


def _root(salt: str | None) -> bytes:
    # Hashed twice, so that no salt can be crafted to equal some other chain's key.
    text = b"" if salt is None else b"salt:" + salt.encode()
    return sha256(sha256(text).digest()).digest()
