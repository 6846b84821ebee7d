"""Block keys: a chained SHA-256 over token ids, the same in every process."""

import struct
from hashlib import sha256


def extend_keys(
    keys: list[bytes], tokens: list[int], block_size: int, salt: str | None, count: int
) -> None:
    """Append to `keys` until it covers the first `count` blocks, which must be full."""
    if len(keys) >= count:
        return
    key = keys[-1] if keys else _root(salt)
    pack = struct.Struct(f"<{block_size}I").pack
    for start in range(len(keys) * block_size, count * block_size, block_size):
        key = sha256(key + pack(*tokens[start : start + block_size])).digest()
        keys.append(key)


def block_keys(tokens: list[int], block_size: int, salt: str | None) -> list[bytes]:
    """The keys of all full blocks."""
    keys: list[bytes] = []
    extend_keys(keys, tokens, block_size, salt, len(tokens) // block_size)
    return keys


def _root(salt: str | None) -> bytes:
    # Hashed twice, so that no salt can be crafted to equal some other chain's key.
    text = b"" if salt is None else b"salt:" + salt.encode()
    return sha256(sha256(text).digest()).digest()
