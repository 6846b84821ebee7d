"""What a sequence needs of a bounded pool, which the engine and the router must agree on."""

from collections.abc import Callable

from msgspec import Struct

# A chat's next turn often lacks the last few tokens of this one's prompt, such as an opening
# <think>. So a prompt's checkpoint lies at least this far before its end.
CHECKPOINT_MARGIN = 8


class Retention(Struct, frozen=True):
    """A bounded block has the index and the key of a paged block.

    It holds those tokens' KV in the windowed layers, or a snapshot of the state after them.
    """

    window: int = 0  # 0: the pool holds recurrent states

    @property
    def kind(self) -> str:
        return "windows" if self.window else "states"

    def needed(self, tokens: int, block_size: int) -> range:
        """The blocks from which a sequence goes on after so many tokens."""
        stop = -(-tokens // block_size)
        if self.window:
            return range(max(0, tokens + 1 - self.window) // block_size, stop)
        return range(max(0, stop - 1), stop)

    def resumable(self, blocks: int, block_size: int, cached: Callable[[int], bool]) -> int:
        """The longest prefix, of at most so many blocks, whose needed blocks are all cached."""
        while blocks:
            needed = reversed(self.needed(blocks * block_size, block_size))
            missing = next((index for index in needed if not cached(index)), None)
            if missing is None:
                break
            blocks = missing
        return blocks

    def sequence_blocks(self, context: int, block_size: int) -> int:
        """What one sequence holds while it decodes, with no grammar, up to this context."""
        if not self.window:
            return 1
        return min(-(-self.window // block_size) + 2, -(-context // block_size))

    def least_blocks(self, context: int, block_size: int) -> int:
        """The smallest pool in which any one job can finish."""
        with_checkpoint = 2 * self.sequence_blocks(context, block_size)
        if self.window:  # a checkpoint's blocks are among the context's
            with_checkpoint = min(with_checkpoint, -(-context // block_size))
        return with_checkpoint + 3


def checkpoint_blocks(prompt_tokens: int, block_size: int) -> int:
    """The prefix of a prompt that its other choices, and a chat's next turn, start from."""
    return max(0, prompt_tokens - CHECKPOINT_MARGIN) // block_size
