"""A stand-in for the engine, which turns sequences into plans, and models to run them on."""

import functools
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from kvrelay.common.checkpoint.resolve import resolve_model
from kvrelay.common.config import ModelInfo, RunnerConfig
from kvrelay.common.engine.step import FED_FORWARD, RowSetup, StepPlan
from kvrelay.common.protocol.request import Logprobs, Sampling
from kvrelay.kernels.reference.sampling import sample as reference_sample
from support.models.checkpoints import tiny_checkpoint
from support.models.specs import reshaped

BLOCK_SIZE = 4
GREEDY = Sampling(max_tokens=1000)


@functools.cache
def tiny_model(family: str = "qwen2", **overrides) -> ModelInfo:
    """The default has a vocabulary that is padded past its tokenizer's."""
    return resolve_model(str(tiny_checkpoint(family, **overrides)))


@functools.cache
def two_layer_shape(kind: str) -> ModelInfo:
    """The last two layers of a tiny shape, which are of both its kinds. A window is 8 tokens."""
    model = resolve_model(f"shape:tiny-{kind}", dummy=True)
    first, last = model.spec.layers[-2:]
    if kind == "windowed":
        first = replace(first, mixer=replace(first.mixer, window=8))
    return replace(model, spec=replace(model.spec, layers=(first, last)))


def config_for(model: ModelInfo, **settings) -> RunnerConfig:
    defaults = {
        "block_size": BLOCK_SIZE,
        "num_blocks": 128,
        "max_model_len": 256,
        "max_rows": 16,
        "max_step_tokens": 256,
    }
    return RunnerConfig(model=model, **{**defaults, **settings})


def described_model(vocab_size: int, token_limit: int, **shape) -> ModelInfo:
    """A model with no files."""
    sizes = {
        "hidden_size": 32,
        "width": 64,
        "num_layers": 1,
        "heads": 2,
        "kv_heads": 1,
        "head_dim": 16,
        "max_positions": 4096,
        "checkpoint_dtype": "float32",
    }
    spec = reshaped(vocab_size=vocab_size, **sizes | shape)
    return ModelInfo(
        name="described",
        spec=spec,
        weights_dir=None,
        tokenizer_dir="",
        tokenizer_digest="",
        token_limit=token_limit,
        eos_token_ids=(0,),
        sampling_defaults={},
        fingerprint="described",
    )


def prompt_of(length: int, seed: int, limit: int = 384) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(4, limit, (length,), generator=generator).tolist()


class TableModel:
    """The logits after token t are `table[t]`. A block of its pool is one int32."""

    block_bytes = 4
    bounded = None
    kv_layout = "none"

    def __init__(self, table: torch.Tensor, sample=reference_sample) -> None:
        self.table = table
        self.sample = sample
        self.most_logit_rows = 0

    def allocate_pool(self, num_blocks, bounded_blocks=0):
        self.pool = torch.arange(num_blocks, dtype=torch.int32)

    def forward(self, batch, keep):
        tokens = batch.tokens.clone() if keep is None else batch.tokens.index_select(0, keep)
        return tokens[:, None]

    def logits(self, hidden):
        self.most_logit_rows = max(self.most_logit_rows, len(hidden))
        return self.table.index_select(0, hidden[:, 0])

    def gather_blocks(self, blocks, out):
        out.view(torch.int32)[:, 0] = self.pool[blocks]

    def scatter_blocks(self, blocks, data):
        self.pool[blocks] = data.view(torch.int32)[:, 0]


@dataclass(eq=False)
class Seq:
    prompt: list[int]
    sampling: Sampling = GREEDY
    row: int = 0
    choice: int = 0
    output: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    mask: bytes | None = None
    logprobs: list[Logprobs] = field(default_factory=list)
    set_up: bool = False
    bounded: dict[int, int] = field(default_factory=dict)  # what its row's bounded table holds
    # A recurrent model leaves a snapshot after each of these numbers of tokens, in `snapshots`.
    snapshot_at: tuple[int, ...] = ()
    snapshots: dict[int, int] = field(default_factory=dict)
    source: int | None = None  # the snapshot that its next step starts from

    def resumed(self, tokens: int, prompt: list[int], **fields) -> "Seq":
        """A sequence that starts from this one's snapshot after whole blocks of `tokens`."""
        blocks = self.blocks[: tokens // BLOCK_SIZE]
        return Seq(prompt, blocks=blocks, computed=tokens, source=self.snapshots[tokens], **fields)


class Driver:
    """Keeps two steps in flight, unless told to read each before it plans the next.

    It frees the blocks that a window has passed and a verify's unused snapshots, and with
    `ruin_freed` fills them with NaN.
    """

    def __init__(
        self, runner, overlap: bool = True, device: str = "cpu", ruin_freed: bool = True
    ) -> None:
        self.runner = runner
        self._ruin_freed = ruin_freed
        self._device = device
        self.free = list(range(runner.num_blocks))
        self.free_bounded = list(reversed(range(runner.bounded_blocks)))  # unlike the paged ids
        self._depth = 1 if overlap else 0
        self._in_flight = []

    def plan(self, seqs: list[Seq], chunk: int = 1 << 30) -> tuple[StepPlan, list[Seq]]:
        """The plan, and the sequences that it samples."""
        plan, sampled = StepPlan(), []
        left = {seq: len(seq.prompt) + len(seq.output) - seq.computed for seq in seqs}
        for seq in sorted(seqs, key=lambda seq: left[seq] > 1):
            tokens = seq.prompt + seq.output
            count = max(1, min(chunk, left[seq]))
            if not seq.set_up:
                seq.set_up = True
                plan.setups.append(
                    RowSetup(
                        seq.row, seq.sampling, seq.choice, len(seq.prompt), tokens, [*seq.blocks]
                    )
                )
            while len(seq.blocks) * BLOCK_SIZE < seq.computed + count:
                seq.blocks.append(self.free.pop(0))
                plan.table_writes.append((seq.row, len(seq.blocks) - 1, seq.blocks[-1]))
            if self.runner.retention:
                self._plan_bounded(plan, seq, count)
            if left[seq] <= 1:
                plan.num_decodes += 1
            elif count == left[seq]:
                plan.sampled_chunks.append(len(plan.rows))
            if count >= left[seq]:
                sampled.append(seq)
            plan.rows.append(seq.row)
            plan.starts.append(seq.computed)
            plan.counts.append(count)
            plan.tokens += tokens[seq.computed : seq.computed + count] or [FED_FORWARD]
            seq.computed += count
        return plan, sampled

    def _plan_bounded(self, plan: StepPlan, seq: Seq, count: int) -> None:
        if self.runner.retention.window:
            indices = range(seq.computed // BLOCK_SIZE, -(-(seq.computed + count) // BLOCK_SIZE))
            table = {i: self.free_bounded.pop(0) for i in indices if i not in seq.bounded}
        else:
            own = seq.bounded[1] if seq.bounded else self.free_bounded.pop(0)
            table, seq.source = {0: own if seq.source is None else seq.source, 1: own}, None
            for tokens in seq.snapshot_at:
                if seq.computed < tokens <= seq.computed + count:
                    seq.snapshots[tokens] = block = self.free_bounded.pop(0)
                    plan.snapshots.append((len(plan.tokens) + tokens - 1 - seq.computed, block))
        for index, block in table.items():
            if seq.bounded.get(index) != block:
                seq.bounded[index] = block
                plan.bounded_writes.append((seq.row, index, block))

    def _take_passed_blocks(self, seqs: list[Seq]) -> list[int]:
        retention, passed = self.runner.retention, []
        for seq in seqs if retention and retention.window else ():
            first = retention.needed(seq.computed, BLOCK_SIZE).start
            passed += [seq.bounded.pop(index) for index in list(seq.bounded) if index < first]
        return passed

    def _discard(self, bounded_blocks: list[int]) -> None:
        if bounded_blocks and self._ruin_freed:
            fill_with_nan(self.runner.model.bounded, bounded_blocks, self._device)
        self.free_bounded += bounded_blocks

    def step(self, seqs: list[Seq], chunk: int = 1 << 30) -> None:
        plan, sampled = self.plan(seqs, chunk)
        self.runner.forward(plan)
        masks = {i: seq.mask for i, seq in enumerate(sampled) if seq.mask is not None}
        future = self.runner.sample(plan, masks)
        self._in_flight.append((future, sampled, self._take_passed_blocks(seqs)))
        self.drain(self._depth)

    def plan_verify(self, drafts: dict[Seq, list[int]]) -> tuple[StepPlan, list[tuple[Seq, int]]]:
        """The plan, and each sample's sequence and position. With no drafts a sequence decodes."""
        assert not self._in_flight
        for seq, tokens in drafts.items():
            assert seq.output and seq.computed == len(seq.prompt) + len(seq.output) - 1
            seq.snapshot_at = tuple(range(seq.computed + 1, seq.computed + 1 + len(tokens)))
            seq.output += tokens
        plan, seqs = self.plan(list(drafts))
        plan.num_verifies, plan.sampled_chunks = len(plan.sampled_chunks), []
        for seq, tokens in drafts.items():
            del seq.output[len(seq.output) - len(tokens) :]
            seq.computed -= 1 + len(tokens)
            seq.snapshot_at = ()
        return plan, [(seq, seq.computed + i) for seq in seqs for i in range(1 + len(drafts[seq]))]

    def verify(self, drafts: dict[Seq, list[int]], mask_at=lambda seq, position: seq.mask) -> None:
        """Each sequence takes its samples up to the first that differs from its draft."""
        plan, samples = self.plan_verify(drafts)
        masks = {i: mask for i, sample in enumerate(samples) if (mask := mask_at(*sample))}
        result = run_plan(self.runner, plan, masks)
        inputs = zip(samples, plan.tokens, result.tokens, strict=True)
        for i, ((seq, position), given, token) in enumerate(inputs):
            if (position, given) == (seq.computed, seq.output[-1]):
                seq.computed += 1
                seq.output.append(token)
                if seq.sampling.logprobs is not None:
                    seq.logprobs.append(result.logprobs[i])
        for seq in drafts:
            seq.source = seq.snapshots.pop(seq.computed, None)
            self._discard([*seq.snapshots.values(), *self._take_passed_blocks([seq])])
            seq.snapshots = {} if seq.source is None else {0: seq.source}  # until the next verify

    def drain(self, leave: int = 0) -> None:
        while len(self._in_flight) > leave:
            future, sampled, passed = self._in_flight.pop(0)
            result = future.result()
            self._discard(passed)
            for i, (seq, token) in enumerate(zip(sampled, result.tokens, strict=True)):
                seq.output.append(token)
                assert (i in result.logprobs) == (seq.sampling.logprobs is not None)
                if i in result.logprobs:
                    seq.logprobs.append(result.logprobs[i])

    def generate(self, seqs: list[Seq], lengths: int | list[int], chunk: int = 1 << 30):
        """Run each sequence until its output has its length, and return the outputs."""
        lengths = [lengths] * len(seqs) if isinstance(lengths, int) else lengths
        ends = {seq: len(seq.prompt) + n - 1 for seq, n in zip(seqs, lengths, strict=True)}
        while running := [seq for seq in seqs if seq.computed < ends[seq]]:
            self.step(running, chunk)
        self.drain()
        return [seq.output for seq in seqs]


def mask_of(allowed, vocab_size: int) -> bytes:
    return sum(1 << token for token in set(allowed)).to_bytes(-(-vocab_size // 8), "little")


def run_plan(runner, plan: StepPlan, masks: dict[int, bytes] | None = None):
    runner.forward(plan)
    return runner.sample(plan, masks or {}).result()


def fill_with_nan(store, blocks, device: str = "cpu") -> None:
    """All bits set is NaN in every floating-point type."""
    data = torch.full((len(blocks), store.block_bytes), 255, dtype=torch.uint8, device=device)
    store.scatter_blocks(torch.tensor(blocks, dtype=torch.int32, device=device), data)


def fill_pool_with_nan(runner, device: str = "cpu") -> None:
    """And the bounded pool, if there is one."""
    fill_with_nan(runner.model, range(runner.num_blocks), device)
    if runner.bounded_blocks:
        fill_with_nan(runner.model.bounded, range(runner.bounded_blocks), device)


def read_blocks(store, blocks, device: str = "cpu") -> torch.Tensor:
    """[blocks, block_bytes] uint8 on the CPU."""
    data = torch.empty(len(blocks), store.block_bytes, dtype=torch.uint8, device=device)
    store.gather_blocks(torch.tensor(blocks, dtype=torch.int32, device=device), data)
    return data.cpu()
