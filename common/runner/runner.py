"""Runs the engine's steps on a model, without making the engine wait for the device."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from kvrelay.common.config import RunnerConfig
from kvrelay.common.engine.step import StepPlan, StepResult
from kvrelay.common.runner.block_copies import BlockCopier, CopyRound
from kvrelay.common.runner.interface import Model, bounded_block_bytes
from kvrelay.common.runner.logprobs import CANDIDATE_STEP, SampleLogprobs, Scoring
from kvrelay.common.runner.pool_size import PoolSize, size_host_pool
from kvrelay.common.runner.precision import Precision, choose_precision
from kvrelay.common.runner.rows import Patch, RowState
from kvrelay.common.runner.sampler import GrammarMasks, LogitsProcessing, Sampler
from kvrelay.common.runner.staging import Array, Staging, Upload, aligned, send
from kvrelay.common.runner.step_inputs import (
    Samples,
    StepInputs,
    pack_batch,
    pack_decodes,
    pack_mixed,
)
from kvrelay.common.runner.stream import ThreadedCudaStream, open_stream

_SETUP_BYTES = 4 << 20  # staging for what a step's budget does not bound: setups and biases


class Graphs(Protocol):
    """Steps that are captured once for each padded shape, and then replayed.

    Decode steps are padded to a batch size, and steps with chunks or drafts to a bucket of tokens.
    A replay's result is valid until the next `forward` or `forward_mixed`.
    """

    @property
    def sizes(self) -> list[int]:
        """Ascending. The last is the runner's number of rows."""

    @property
    def buckets(self) -> list[int]:
        """Ascending."""

    def padded(self, count: int) -> int:
        """The smallest size that holds `count` decodes."""

    def bucket(self, tokens: int) -> int | None:
        """The smallest bucket that holds that many tokens, if any does."""

    def capture(
        self, size: int, forward: Callable[[], Tensor], sample: Callable[[Tensor], Tensor]
    ) -> None:
        """Call with the largest size first. `sample` is given what `forward` returns."""

    def capture_mixed(self, bucket: int, forward: Callable[[], Tensor]) -> None:
        """Call with the largest bucket first."""

    def forward(self, size: int) -> Tensor: ...

    def sample(self, size: int) -> Tensor:
        """Replay on the result of that size's `forward`."""

    def forward_mixed(self, bucket: int) -> Tensor: ...

    def close(self) -> None: ...


GraphsFactory = Callable[[int, int], Graphs]  # takes the most rows and the most tokens of a step


@dataclass(slots=True)
class _Step:
    """A plan as packed by the engine's thread, and its results on the device so far."""

    staging: Staging
    upload: Upload
    patch: Patch | None
    copies: list[CopyRound]
    inputs: StepInputs | None  # None if the plan has no entry
    processing: LogitsProcessing | None
    graph_size: int | None  # of the decode graphs that it replays, if any
    bucket: int | None  # of the mixed graph that it replays, if any
    hidden: Tensor | None = None  # the samples' hidden states; None if nothing is sampled
    logits: Tensor | None = None


class ModelRunner:
    """The engine's `Runner`. It allocates the KV pool and, with `graphs`, captures CUDA graphs.

    Without `pool`, the pool is sized as for a CPU. `host_waits` says that a step on a GPU makes
    the host wait for other ranks. The other keywords only describe the runner.
    """

    def __init__(
        self,
        model: Model,
        config: RunnerConfig,
        graphs: GraphsFactory | None = None,
        *,
        pool: PoolSize | None = None,
        host_waits: bool = False,
        kernels: str | None = None,
        precision: Precision | None = None,
        notices: Sequence[str] = (),
    ) -> None:
        device = torch.device(config.device)
        pool = pool or size_host_pool(config, model.block_bytes, bounded_block_bytes(model))
        self.model = model
        self.num_blocks = pool.num_blocks
        self.bounded_blocks = pool.bounded_blocks
        self.retention = config.model.spec.pools.retention if model.bounded else None
        self.max_model_len = pool.max_model_len
        self.kernels = kernels or config.kernels
        self.precision = precision or choose_precision(config, self.kernels)
        self.dtype = self.precision.dtype
        self.device_id = _device_id(device)
        self.notices = [*notices, *pool.notices]

        model.allocate_pool(pool.num_blocks, pool.bounded_blocks)
        self._token_limit = config.model.token_limit
        self._rows = RowState(config, pool.max_model_len, self.retention)
        self._sampler = Sampler(config, pool.max_model_len)
        self._copier = BlockCopier(model, device)
        self._stagings = _make_stagings(config)
        self._stream = ThreadedCudaStream(device) if host_waits else open_stream(device)
        self._started: Future[_Step] | None = None
        self.graphs = graphs(config.max_rows, config.max_step_tokens) if graphs else None
        self.graph_sizes = list(self.graphs.sizes) if self.graphs else []
        self.graph_buckets = list(self.graphs.buckets) if self.graphs else []
        for bucket in reversed(self.graph_buckets):
            self._stream.finish(partial(self._capture_mixed, bucket)).result()
        for size in reversed(self.graph_sizes):
            self._stream.finish(partial(self._capture, size)).result()

    def forward(self, plan: StepPlan) -> None:
        assert self._started is None, "the last step was not sampled"
        self._stagings.reverse()
        staging = self._stagings[0]
        staging.open()
        work: Callable[[], _Step]
        try:
            work = partial(self._run_model, self._pack(plan, staging))
        except Exception as error:
            work = partial(_raise, error)
        self._started = self._stream.start(work)

    def sample(self, plan: StepPlan, masks: dict[int, bytes]) -> Future[StepResult]:
        assert self._started is not None, "no step was started"
        started, self._started = self._started, None
        staging = self._stagings[0]
        work: Callable[[], Callable[[], StepResult]]
        try:
            packed = self._sampler.pack_masks(masks, staging)
            work = partial(self._run_sampler, started, packed, staging.seal() if packed else [])
        except Exception as error:
            work = partial(_raise, error)
        finished = self._stream.finish(work)
        staging.hold_until(finished)
        return finished

    def close(self) -> None:
        """Wait for the steps in flight, then end the thread and free the graphs."""
        self._stream.close()
        if self.graphs:
            self.graphs.close()

    def _pack(self, plan: StepPlan, staging: Staging) -> _Step:
        """All of a step's host work. The inputs come first, so that their addresses repeat."""
        self._rows.update(plan)
        inputs, size, bucket = None, None, None
        if len(plan.rows) > plan.num_decodes or plan.scorings:
            bucket = self.graphs.bucket(len(plan.tokens)) if self.graphs else None
            inputs = pack_mixed(plan, bucket, self._rows, staging)
        elif plan.rows:
            size = self.graphs.padded(plan.num_decodes) if self.graphs else None
            inputs = pack_decodes(plan, size or plan.num_decodes, self._rows, staging)
        # A row that is set up twice keeps the later sequence, since these copies run in order.
        histories = [copy for setup in plan.setups for copy in self._sampler.set_up(setup, staging)]
        processing = self._sampler.pack(inputs.samples, staging) if inputs else None
        patch = self._rows.pack_changes(staging)
        copies = self._copier.pack(plan.block_copies, staging)
        upload = staging.seal() + histories
        return _Step(staging, upload, patch, copies, inputs, processing, size, bucket)

    def _run_model(self, step: _Step) -> _Step:
        send(step.upload)
        if step.patch:
            self._rows.apply(step.patch)
        self._copier.copy(step.copies)
        inputs = step.inputs
        if inputs is None:
            return step
        if self.graphs and step.graph_size:
            hidden = self.graphs.forward(step.graph_size)
        elif self.graphs and step.bucket:
            assert inputs.keep is not None
            self._feed_decodes(inputs)
            hidden = self.graphs.forward_mixed(step.bucket).index_select(0, inputs.keep)
        else:
            hidden = self._hidden_states(inputs)
        for scoring in inputs.scorings:
            scoring.fetch(self.model, hidden, self._token_limit, step.staging)
        if len(inputs.samples.host_rows):
            step.hidden = hidden if inputs.picks is None else hidden.index_select(0, inputs.picks)
            if step.processing:
                # Done here because, with a grammar, `sample` waits for the previous step's token.
                step.logits = self.model.logits(step.hidden)
                self._sampler.adjust(step.logits, inputs.batch.tokens, step.processing)
        return step

    def _run_sampler(
        self, started: Future[_Step], masks: GrammarMasks | None, upload: Upload
    ) -> Callable[[], StepResult]:
        """Returns a function that reads the step's result once the device has finished."""
        step = started.result()
        inputs, logits = step.inputs, step.logits
        if inputs is None or step.hidden is None:
            return partial(_read, None, [], inputs.scorings if inputs else [])
        if self.graphs and step.graph_size and logits is None and masks is None:
            tokens = self.graphs.sample(step.graph_size)
        else:
            if logits is None:
                logits = self.model.logits(step.hidden)
            if masks:
                send(upload)
                self._sampler.mask(logits, masks)
            tokens = self._choose(logits, inputs.samples)
        groups = step.processing.logprobs if step.processing else []
        for group in groups:
            group.fetch(tokens, self._token_limit, step.staging)
        fetched = step.staging.fetch(tokens)[: len(inputs.samples.host_rows)]
        return partial(_read, fetched, groups, inputs.scorings)

    def _hidden_states(self, inputs: StepInputs) -> Tensor:
        self._feed_decodes(inputs)
        return self.model.forward(inputs.batch, inputs.keep)

    def _feed_decodes(self, inputs: StepInputs) -> None:
        """Give each decode the token that was last sampled in its row."""
        if decodes := len(inputs.sources):
            decoded = inputs.batch.tokens[:decodes]
            torch.index_select(self._rows.last_tokens, 0, inputs.sources, out=decoded)

    def _choose(self, logits: Tensor, samples: Samples) -> Tensor:
        """logits: [K, vocab]. Returns [K] int32, and keeps them for the rows' next decodes."""
        real = logits[:, : self._token_limit]
        tokens = self.model.sample(real, samples.rows, samples.positions, self._rows.sampling)
        self._rows.last_tokens.index_copy_(0, samples.destinations, tokens)
        return tokens

    def _capture(self, size: int) -> Callable[[], None]:
        """Capture a batch that is all padding, so that warming it up writes no block.

        It goes through `RunnerStream.finish`, so that the staging is not reused too early.
        """
        assert self.graphs is not None
        staging = self._stagings[0]
        staging.open()
        inputs = pack_decodes(StepPlan(), size, self._rows, staging)
        send(staging.seal())
        self.graphs.capture(
            size,
            lambda: self._hidden_states(inputs),
            lambda hidden: self._choose(self.model.logits(hidden), inputs.samples),
        )
        return lambda: None

    def _capture_mixed(self, bucket: int) -> Callable[[], None]:
        """As `_capture`. The graph keeps every token's hidden state, for any step to pick from."""
        assert self.graphs is not None
        staging = self._stagings[0]
        staging.open()
        batch = pack_batch(StepPlan(), bucket, self._rows, staging)
        send(staging.seal())
        self.graphs.capture_mixed(bucket, lambda: self.model.forward(batch, None))
        return lambda: None


def _read(
    tokens: Array | None, groups: list[SampleLogprobs], scorings: list[Scoring]
) -> StepResult:
    result = StepResult([] if tokens is None else tokens.tolist())
    for group in groups:
        result.logprobs.update(group.read())
    result.scores = [scoring.read() for scoring in scorings]
    return result


def _raise(error: Exception) -> NoReturn:
    """Queued in place of a step whose packing failed, so that its future fails in step order."""
    raise error


def _make_stagings(config: RunnerConfig) -> list[Staging]:
    """A Staging for each step in flight, sized for the largest step that the budget allows."""
    rows, tokens = config.max_samples, config.max_step_tokens
    mask_bytes = -(-config.model.token_limit // 8)
    input_bytes = aligned(36 * tokens + (256 + mask_bytes) * rows + _SETUP_BYTES)
    result_bytes = (tokens + rows) * (12 * CANDIDATE_STEP + 32)
    device_buffer = torch.empty(input_bytes, dtype=torch.uint8, device=config.device)
    return [Staging(device_buffer, result_bytes), Staging(device_buffer, result_bytes)]


def _device_id(device: torch.device) -> str:
    if device.type != "cuda":
        return "cpu"
    return str(torch.cuda.get_device_properties(device).uuid)
