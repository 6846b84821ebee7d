"""The parts of Gated DeltaNet that are parallel over tokens, before and after the recurrence.

A program takes some tokens of one head of q, k or v. An entry's first tokens need the convolution's
earlier inputs from the source block, which its last token may be about to overwrite. So the first
kernel only reads the pool, and copies those inputs aside. The second only writes it.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu import launch
from kvrelay.kernels.interface import Batch
from kvrelay.kernels.tensor_kernels import UNIT_NORM_EPS

# The int32 fields of a token. For padding, each is -1.
_ENTRY = tl.constexpr(0)
_INDEX = tl.constexpr(1)  # within the entry
_SOURCE = tl.constexpr(2)  # the entry's; -1 if it starts from zeros
_DESTINATION = tl.constexpr(3)  # the entry's, in its last token only
_SNAPSHOT = tl.constexpr(4)
_WORDS = tl.constexpr(5)

_UNIT_NORM_EPS = tl.constexpr(UNIT_NORM_EPS)


@triton.jit(
    do_not_specialize=["table_width", "num_entries"],
    do_not_specialize_on_alignment=[
        "offsets_ptr", "positions_ptr", "rows_ptr", "slots_ptr", "tables_ptr"
    ],
)  # fmt: skip
def _plan_delta_kernel(
    tokens_ptr,
    stop_entry_ptr,
    offsets_ptr,
    positions_ptr,
    rows_ptr,
    slots_ptr,
    tables_ptr,
    table_width,
    num_entries,
    TOKENS: tl.constexpr,
):
    entry = tl.program_id(0)
    start, stop = tl.load(offsets_ptr + entry), tl.load(offsets_ptr + entry + 1)
    row = tl.load(rows_ptr + entry)
    real = (row >= 0) & (start < stop)
    table_ptr = tables_ptr + row.to(tl.int64) * table_width
    source = tl.load(table_ptr, tl.load(positions_ptr + start, real, other=0) > 0, other=-1)
    destination = tl.load(table_ptr + 1, real, other=-1)
    for first in range(start, stop, TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        fields, mask = tokens_ptr + tokens * _WORDS, tokens < stop
        tl.store(fields + _ENTRY, tl.where(real, entry, -1), mask)
        tl.store(fields + _INDEX, tl.where(real, tokens - start, -1), mask)
        tl.store(fields + _SOURCE, source, mask)
        tl.store(fields + _DESTINATION, tl.where(tokens == stop - 1, destination, -1), mask)
        tl.store(fields + _SNAPSHOT, tl.load(slots_ptr + tokens, mask & real, other=-1), mask)
    if entry == 0:
        stop_entry = 0
        for first in range(0, num_entries, TOKENS):
            entries = first + tl.arange(0, TOKENS)
            rows = tl.load(rows_ptr + entries, entries < num_entries, other=-1)
            stop_entry = tl.maximum(stop_entry, tl.max(tl.where(rows >= 0, entries + 1, 0), 0))
        tl.store(stop_entry_ptr, stop_entry)


def plan_tokens(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each token's fields, [T, words], and the entry from which on there is only padding, [1].

    The fields are all written because every token, padding too, belongs to an entry.
    """
    fields = batch.rows.new_empty((len(batch.tokens), _WORDS.value))
    stop_entry = batch.rows.new_empty(1)
    launch.launch(
        _plan_delta_kernel, (len(batch.rows),),
        fields, stop_entry, batch.offsets, batch.positions, batch.rows, batch.slots,
        batch.block_tables, batch.block_tables.stride(0), len(batch.rows), TOKENS=256,
    )  # fmt: skip
    return fields, stop_entry


@triton.jit
def _field(tokens_ptr, tokens, num_tokens, FIELD: tl.constexpr):
    return tl.load(tokens_ptr + tokens * _WORDS + FIELD, tokens < num_tokens, other=-1)


@triton.jit
def _head_channels(
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Where this program's head is in a row of qkvz and among a block's oldest inputs, and a mask.

    Also its number among the value heads, which is negative for a head of q or k.
    """
    head, columns = tl.program_id(1), tl.arange(0, COLUMNS)[None, :]
    value_head = head - 2 * KEY_HEADS
    values_before = tl.maximum(value_head, 0)
    channel = tl.minimum(head, 2 * KEY_HEADS) * KEY_DIM + values_before * VALUE_DIM
    key_head = tl.where(value_head < 0, head % KEY_HEADS, values_before // GROUP)
    in_key_head = tl.minimum(head // KEY_HEADS, 2) * KEY_DIM + values_before % GROUP * VALUE_DIM
    in_block = key_head * HEAD_FLOATS + GROUP * KEY_DIM * VALUE_DIM + in_key_head
    in_head = columns < tl.where(value_head < 0, KEY_DIM, VALUE_DIM)
    return channel + columns, in_block + columns, in_head, value_head


@triton.jit
def _silu(x):
    return x / (1.0 + tl.exp(-x))


@triton.jit
def _softplus(x):
    """max(x, 0) + log(1 + y), where y = exp(-|x|).

    The fast logarithm has no relative accuracy near 1, and a slow head's decay is all there. This
    is the series of 2 * atanh(y / (2 + y)), whose argument is at most a third.
    """
    y = tl.exp(-tl.abs(x))
    z = y / (2.0 + y)
    series = 1.0 / 15.0
    for term in tl.static_range(6, -1, -1):
        series = series * (z * z) + 1.0 / (2 * term + 1)
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL) + 2.0 * z * series


@triton.jit(do_not_specialize=["num_tokens"])
def delta_inputs_kernel(
    qkvz_ptr,
    ba_ptr,
    convolution_ptr,
    log_decay_ptr,
    time_bias_ptr,
    states_ptr,
    tokens_ptr,
    qkv_ptr,
    gates_ptr,
    earlier_ptr,  # [entries, TAPS - 1, channels]: the inputs before each entry, oldest first
    num_tokens,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The convolution and SiLU, the norms of q and k, and the two gates of each value head."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    HEAD_CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    CHANNELS: tl.constexpr = KEY_HEADS * HEAD_CHANNELS
    STRIDE: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    channels, in_block, in_head, value_head = _head_channels(
        KEY_HEADS, GROUP, KEY_DIM, VALUE_DIM, HEAD_FLOATS, COLUMNS
    )
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    entry = _field(tokens_ptr, tokens, num_tokens, _ENTRY).to(tl.int64)
    index = _field(tokens_ptr, tokens, num_tokens, _INDEX)
    source = _field(tokens_ptr, tokens, num_tokens, _SOURCE).to(tl.int64)
    stored = states_ptr + source * (KEY_HEADS * HEAD_FLOATS) + in_block

    x = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        inputs = qkvz_ptr + (tokens - back) * STRIDE + channels
        seen = tl.load(inputs, (index >= back) & in_head, other=0.0).to(tl.float32)
        if back > 0:
            is_stored = (index < back) & (source >= 0) & in_head
            old = tl.load(stored + (index + tap) * HEAD_CHANNELS, is_stored, other=0.0)
            earlier = earlier_ptr + (entry * (TAPS - 1) + tap) * CHANNELS + channels
            tl.store(earlier, old, (index == 0) & in_head)
            seen = tl.where(index >= back, seen, old)
        x += seen * tl.load(convolution_ptr + channels * TAPS + tap, in_head, other=0.0)
    x = _silu(x)

    if value_head < 0:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _UNIT_NORM_EPS)
        x *= tl.where(tl.program_id(1) < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    else:
        b_ptrs = ba_ptr + tokens * (2 * HEADS) + value_head
        b = tl.load(b_ptrs, index >= 0, other=0.0).to(tl.float32)
        a = tl.load(b_ptrs + HEADS, index >= 0, other=0.0).to(tl.float32)
        step = _softplus(a + tl.load(time_bias_ptr + value_head))
        gates = gates_ptr + (tokens * HEADS + value_head) * 2
        tl.store(gates, tl.exp(-tl.exp(tl.load(log_decay_ptr + value_head)) * step), index >= 0)
        tl.store(gates + 1, 1.0 / (1.0 + tl.exp(-b)), index >= 0)
    tl.store(qkv_ptr + tokens * CHANNELS + channels, x, (index >= 0) & in_head)


@triton.jit(do_not_specialize=["num_tokens"])
def delta_outputs_kernel(
    qkvz_ptr,
    read_ptr,
    earlier_ptr,
    norm_ptr,
    tokens_ptr,
    states_ptr,
    out_ptr,
    num_tokens,
    eps,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The gated norm of what the recurrence read, and the inputs that belong in each new state."""
    VALUES: tl.constexpr = KEY_HEADS * GROUP * VALUE_DIM
    HEAD_CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    CHANNELS: tl.constexpr = KEY_HEADS * HEAD_CHANNELS
    STRIDE: tl.constexpr = CHANNELS + VALUES
    channels, in_block, in_head, value_head = _head_channels(
        KEY_HEADS, GROUP, KEY_DIM, VALUE_DIM, HEAD_FLOATS, COLUMNS
    )
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    entry = _field(tokens_ptr, tokens, num_tokens, _ENTRY).to(tl.int64)
    index = _field(tokens_ptr, tokens, num_tokens, _INDEX)
    destination = _field(tokens_ptr, tokens, num_tokens, _DESTINATION).to(tl.int64)
    snapshot = _field(tokens_ptr, tokens, num_tokens, _SNAPSHOT).to(tl.int64)

    saved = ((destination >= 0) | (snapshot >= 0)) & in_head
    for place in tl.static_range(TAPS - 1):
        back = TAPS - 2 - place
        inputs = qkvz_ptr + (tokens - back) * STRIDE + channels
        seen = tl.load(inputs, saved & (index >= back)).to(tl.float32)
        if back > 0:
            earlier = earlier_ptr + (entry * (TAPS - 1) + index + 1 + place) * CHANNELS + channels
            seen = tl.where(index >= back, seen, tl.load(earlier, saved & (index < back)))
        stored = states_ptr + place * HEAD_CHANNELS + in_block
        tl.store(stored + destination * (KEY_HEADS * HEAD_FLOATS), seen, saved & (destination >= 0))
        tl.store(stored + snapshot * (KEY_HEADS * HEAD_FLOATS), seen, saved & (snapshot >= 0))

    if value_head >= 0:
        columns = tl.arange(0, COLUMNS)[None, :]
        values, real = value_head * VALUE_DIM + columns, (index >= 0) & in_head
        x = tl.load(read_ptr + tokens * VALUES + values, real, other=0.0)
        z = tl.load(qkvz_ptr + tokens * STRIDE + CHANNELS + values, real, other=0.0)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / VALUE_DIM + eps)
        x = x * scale * tl.load(norm_ptr + columns, in_head) * _silu(z.to(tl.float32))
        tl.store(out_ptr + tokens * VALUES + values, x, (tokens < num_tokens) & in_head)
