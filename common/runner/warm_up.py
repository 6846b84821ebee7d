"""Dummy steps that run every code path once, so that no request pays for compiling or loading."""

from collections.abc import Iterator

from kvrelay.common.config import RunnerConfig
from kvrelay.common.engine.step import PromptScoring, RowSetup, Runner, StepPlan
from kvrelay.common.protocol.request import Sampling
from kvrelay.common.protocol.retention import Retention

_GREEDY = Sampling(max_tokens=1)
_RANDOM = Sampling(max_tokens=1, temperature=0.8, top_k=2, top_p=0.9, min_p=0.01)
_EVERYTHING = Sampling(
    max_tokens=2,
    temperature=0.8,
    top_p=0.9,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    frequency_penalty=0.1,
    logit_bias={0: 1.0},
    stop_token_ids=(0,),
    min_tokens=2,
    logprobs=1,
)


def run_one_step(runner: Runner, config: RunnerConfig) -> None:
    """The whole warm-up on a CPU: one step starts the threads and shows that the model runs."""
    _run(runner, config, _plan(runner, config, _GREEDY, decodes=1))


def warm_up(
    runner: Runner, config: RunnerConfig, decode_sizes: list[int], buckets: list[int], deep: bool
) -> None:
    """Run every shape and feature, the largest first so that the rest reuse its memory.

    A graph's first replay is slow too, so each of `decode_sizes` and `buckets` gets a step.
    With `deep`, the largest step runs at the end of the context, for attention whose memory
    grows with the keys.
    """
    for plan in _plans(runner, config, decode_sizes, buckets, deep):
        _run(runner, config, plan)


def _plans(
    runner: Runner, config: RunnerConfig, decode_sizes: list[int], buckets: list[int], deep: bool
) -> Iterator[StepPlan]:
    budget = config.max_step_tokens
    max_running = min(config.max_rows, budget)
    worst = _plan(runner, config, _EVERYTHING, max_running - 1, budget - max_running + 1, deep)
    worst.scorings = [PromptScoring(max_running - 1, [0] * worst.counts[max_running - 1], 1)]
    yield worst
    if config.max_drafts:
        # Only a verify step has more rows of logits than the runner has rows.
        most = min(config.max_samples, budget)
        yield _verify_plan(runner, config, _EVERYTHING, most, deep)
        yield _verify_plan(runner, config, _RANDOM, min(1 + config.max_drafts, most), deep)
    yield _plan(runner, config, _GREEDY, 0, budget, deep)
    for size in reversed(decode_sizes):
        yield _plan(runner, config, _EVERYTHING, size)
        yield _plan(runner, config, _RANDOM, size)
    powers = (1 << i for i in range(budget.bit_length()))
    for tokens in sorted({budget, *powers, *buckets}, reverse=True):
        yield _plan(runner, config, _GREEDY, 0, tokens)
        if tokens > 1 and max_running > 1:
            decodes = min(tokens, max_running) // 2
            yield _plan(runner, config, _RANDOM, decodes, tokens - decodes)
    middle_chunk = _plan(runner, config, _GREEDY, 0, min(budget, 3))
    middle_chunk.sampled_chunks = []
    yield middle_chunk
    # These also load the gather and scatter kernels that KV links use. Triton compiles separate
    # variants for 1, for multiples of 16 and for other counts, unless a kernel opts out.
    for count in (1, 2, 16):
        yield StepPlan(block_copies=[(0, block % runner.num_blocks) for block in range(count)])


def _plan(
    runner: Runner,
    config: RunnerConfig,
    sampling: Sampling,
    decodes: int,
    chunk_tokens: int = 0,
    deep: bool = False,
    longest_chunk: int | None = None,
) -> StepPlan:
    """A dummy plan whose chunks are as long as they may be. Rows may use the same blocks."""
    context = runner.max_model_len
    longest = min(context, longest_chunk or context)
    counts = [1] * decodes + [
        min(longest, chunk_tokens - done) for done in range(0, chunk_tokens, longest)
    ]
    plan = StepPlan(num_decodes=decodes)
    for row, count in enumerate(counts[: config.max_rows]):
        end = context if deep and row >= decodes else count
        blocks = [index % runner.num_blocks for index in range(-(-end // config.block_size))]
        plan.setups.append(RowSetup(row, sampling, 0, end, [0] * end, blocks))
        plan.rows.append(row)
        plan.starts.append(end - count)
        plan.counts.append(count)
        plan.tokens += [0] * count
    plan.sampled_chunks = list(range(decodes, len(plan.rows)))
    if runner.bounded_blocks and (retention := config.model.spec.pools.retention):
        _add_bounded_blocks(plan, retention, runner.bounded_blocks)
    return plan


def _verify_plan(
    runner: Runner, config: RunnerConfig, sampling: Sampling, tokens: int, deep: bool
) -> StepPlan:
    plan = _plan(runner, config, sampling, 0, tokens, deep, 1 + config.max_drafts)
    plan.num_verifies, plan.sampled_chunks = len(plan.rows), []
    return plan


def _add_bounded_blocks(plan: StepPlan, retention: Retention, pool_blocks: int) -> None:
    """A state's snapshot goes to block 0, which no entry ends in."""
    for setup in plan.setups:
        if retention.window:
            table = [index % pool_blocks for index in range(len(setup.blocks))]
        else:
            table = [1 + setup.row % (pool_blocks - 1)] * 2
        plan.bounded_writes += [(setup.row, index, block) for index, block in enumerate(table)]
    if not retention.window:
        plan.snapshots.append((len(plan.tokens) - 1, 0))


def _run(runner: Runner, config: RunnerConfig, plan: StepPlan) -> None:
    allow_all = b"\xff" * -(-config.model.spec.vocab_size // 8)
    masked = any(setup.sampling is _EVERYTHING for setup in plan.setups)
    samples = sum(plan.counts[: plan.first_chunk]) + len(plan.sampled_chunks)
    masks = dict.fromkeys(range(samples), allow_all) if masked else {}
    runner.forward(plan)
    runner.sample(plan, masks).result()
