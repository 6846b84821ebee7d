"""The block pool: reference counts, the prefix cache and its eviction."""

from collections import OrderedDict
from collections.abc import Mapping


class BlockPool:
    """Each block is held (referenced), cached (unreferenced, with a prefix-cache key) or free."""

    def __init__(self, num_blocks: int) -> None:
        self.total = num_blocks
        self._references = [0] * num_blocks
        self._key_of: list[bytes | None] = [None] * num_blocks
        self._block_of: dict[bytes, int] = {}
        self._free = list(reversed(range(num_blocks)))  # a stack, so that few pages get touched
        self._cached: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def held(self) -> int:
        return self.total - self.available

    @property
    def cached(self) -> int:
        return len(self._cached)

    def match(self, keys: list[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. This takes no reference to them."""
        blocks = []
        for key in keys:
            block = self._block_of.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def count_unheld(self, blocks: list[int]) -> int:
        return sum(block in self._cached for block in blocks)

    def count_freed(self, released: Mapping[int, int]) -> int:
        """How many of these blocks would be available with so many references fewer."""
        return sum(self._references[block] == count for block, count in released.items())

    def hold(self, blocks: list[int]) -> None:
        """Add a reference to blocks that are held or cached."""
        for block in blocks:
            if not self._references[block]:
                del self._cached[block]
            self._references[block] += 1

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            key = self._key_of[block]
            assert key is not None
            self._key_of[block] = None
            del self._block_of[key]
            self._changes[key] = False
        self._references[block] = 1
        return block

    def release(self, blocks: list[int], evict_first: bool = False) -> None:
        """Drop a reference to each block. The tail is evicted first, as a hit needs the head."""
        for block in reversed(blocks):
            assert self._references[block] > 0
            self._references[block] -= 1
            if self._references[block]:
                continue
            if self._key_of[block] is None:
                self._free.append(block)
            else:
                self._cached[block] = None
                if evict_first:
                    self._cached.move_to_end(block, last=False)

    def publish(self, block: int, key: bytes) -> None:
        """Add a held, fully written block to the prefix cache, unless its key is there already."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key
            self._changes[key] = True

    def forget_prefixes(self) -> None:
        """Empty the prefix cache. Held blocks stay held, and are free once they are released."""
        self._changes |= dict.fromkeys(self._block_of, False)
        self._free += self._cached
        self._cached.clear()
        self._block_of.clear()
        self._key_of = [None] * self.total

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The keys stored and removed since the last call."""
        changes, self._changes = self._changes, {}
        stored = [key for key, present in changes.items() if present]
        return stored, [key for key, present in changes.items() if not present]

    def report_all_keys(self) -> None:
        """Make the next `take_changes` list every key, for a proxy that knows none."""
        self._changes = dict.fromkeys(self._block_of, True)
