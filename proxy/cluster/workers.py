"""The registry of workers: which have joined, which may join, and each one's load."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import to_builtins
from msgspec.structs import asdict, replace

from kvrelay.common.config import ModelInfo, Role
from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.fair_share import fair_slots, fair_tokens
from kvrelay.common.protocol.request import Job
from kvrelay.common.protocol.step_times import StepWork
from kvrelay.proxy.cluster.drafts import DraftCounts, RecentDrafts
from kvrelay.proxy.cluster.pools import BoundedCache

MIN_SPARE_SLOTS = 4
LOST_SHOWN = 16
LOST_SHOWN_S = 60.0
_GAUGES = (
    *("running", "waiting", "receiving"),
    *("blocks_held", "blocks_reserved", "blocks_cached", "transfers"),
    *("bounded_blocks_held", "bounded_blocks_reserved", "bounded_blocks_cached"),
)

_ARITHMETIC_ADVICE = ". With --dtype float32 on every worker, any processors can work together"


@dataclass(slots=True)
class _Load:
    """What one request has sent a worker to decode."""

    jobs: int = 0
    sequences: int = 0
    tokens: int = 0


@dataclass(eq=False, slots=True)
class WorkerHandle:
    peer: bytes  # its connection
    id: str
    role: Role
    identity: m.Identity
    hardware: m.Hardware
    stats: m.Stats
    post: Callable[[bytes, m.Message], bool]

    ready: bool = False  # its first links have been opened, or have failed
    draining: bool = False
    dismissed: bool = False
    unreachable: bool = False
    lost_at_s: float | None = None
    silent_s: float = 0.0
    stats_at_s: float = 0.0  # when `stats` came
    last_ping: int = 0  # the number of the last ping that it answered
    sent_serial: int = 0
    received_serial: int = 0

    cache: set[bytes] = field(default_factory=set)
    # The block keys of its jobs, which it will soon have cached, with a count of jobs for each.
    pending_keys: dict[bytes, int] = field(default_factory=dict)
    bounded_cache: BoundedCache | None = None
    jobs: dict[int, None] = field(default_factory=dict)  # job ids, oldest first
    prefill_tokens: int = 0  # routed to it and not yet computed
    prefill_pairs: int = 0  # the attention pairs of those tokens
    prefill_began_s: float = 0.0  # when it began on the first of them, as far as the proxy knows
    sequences: int = 0  # how many it decodes or will decode
    context_tokens: int = 0  # in those sequences' prompts
    loads: dict[tuple[int, int], _Load] = field(default_factory=dict)  # by priority and request
    recent_tokens: float = 0.0  # uncached tokens routed to it, decaying with the cluster's traffic
    last_picked: int = 0
    recent_drafts: RecentDrafts = field(default_factory=RecentDrafts)
    _ahead: dict[tuple[int, bool, int], tuple[int, int]] = field(default_factory=dict)  # a memo

    def send(self, message: m.Message) -> bool:
        if isinstance(message, m.Numbered):
            self.sent_serial += 1
            message = replace(message, serial=self.sent_serial)
        if not self.unreachable and not self.post(self.peer, message):
            self.unreachable = True
        return not self.unreachable

    def add_job(self, job: Job) -> None:
        if job.id not in self.jobs:
            self.jobs[job.id] = None
            for key in job.keys:
                self.pending_keys[key] = self.pending_keys.get(key, 0) + 1

    def remove_job(self, job: Job) -> None:
        if job.id in self.jobs:
            del self.jobs[job.id]
            for key in job.keys:
                if (others := self.pending_keys.pop(key) - 1) > 0:
                    self.pending_keys[key] = others

    def count_decoding(self, job: Job, sign: int) -> None:
        """Add a job that it is to decode to its load, or with a sign of -1 take it off."""
        sequences = sign * (1 + len(job.forks))
        tokens = sign * (len(job.prompt) + len(job.output) + sum(len(f.output) for f in job.forks))
        self.sequences += sequences
        self.context_tokens += tokens
        self._ahead.clear()
        load = self.loads.setdefault((job.priority, job.request), _Load())
        load.jobs += sign
        load.sequences += sequences
        load.tokens += tokens
        if not load.jobs:
            del self.loads[job.priority, job.request]

    def add_prefill(self, job: Job, work: StepWork, now_s: float) -> None:
        if self.bounded_cache is not None:
            self.bounded_cache.count_prefilling(job, 1)
        if not self.prefill_tokens:
            self.prefill_began_s = now_s
        self.prefill_tokens += work.prompt_tokens
        self.prefill_pairs += work.attention_pairs

    def remove_prefill(self, job: Job, work: StepWork, now_s: float) -> None:
        if self.bounded_cache is not None:
            self.bounded_cache.count_prefilling(job, -1)
        self.prefill_began_s = now_s
        self.prefill_tokens -= work.prompt_tokens
        self.prefill_pairs -= work.attention_pairs

    def overflow(self, length: int, pool_share: float = 1.0) -> float:
        """By what fraction one more prompt would exceed its running slots or its pool, or 0."""
        slots = (self.sequences + 1) / self.stats.max_num_seqs
        pool = (self.context_tokens + length) / (pool_share * self.pool_tokens)
        if self.bounded_cache is not None:
            mean_length = (self.context_tokens + length) // (self.sequences + 1)
            each = self.bounded_cache.retention.sequence_blocks(
                mean_length, self.identity.block_size
            )
            slots = max(slots, (self.sequences + 1) * each / self.hardware.bounded_blocks_total)
        return max(0.0, slots - 1, pool - 1)

    def cached_tokens(self, keys: list[bytes], include_pending: bool) -> int:
        """The length of a prompt's prefix in its cache, and optionally in `pending_keys`."""
        pending = self.pending_keys if include_pending else {}
        misses = (i for i, key in enumerate(keys) if key not in self.cache and key not in pending)
        return next(misses, len(keys)) * self.identity.block_size

    def skipped_tokens(self, keys: list[bytes], length: int, include_pending: bool) -> int:
        """Of those, the ones that it would not compute: it needs their window or state too."""
        tokens, size = self.cached_tokens(keys, include_pending), self.identity.block_size
        if self.bounded_cache is None:
            return tokens
        blocks = min(tokens, length - 1) // size
        return self.bounded_cache.resumable(keys, blocks, include_pending) * size

    def bounded_bytes(self, length: int) -> int:
        """The window or the state of a hand-over."""
        if self.bounded_cache is None:
            return 0
        blocks = self.bounded_cache.retention.needed(length, self.identity.block_size)
        return len(blocks) * self.hardware.bounded_block_bytes

    @property
    def takes_work(self) -> bool:
        return not (self.draining or self.unreachable)

    @property
    def has_capacity(self) -> bool:
        """It queues just enough to refill a running slot at once. The proxy keeps the rest."""
        return self._can_queue(self.sequences, self.context_tokens)

    def has_capacity_for(self, priority: int, request: int) -> bool:
        """The same, leaving out the load that this request's next prompt would preempt."""
        slots, context = fair_slots(self.stats.max_num_seqs), fair_tokens(self.pool_tokens)
        own = self.loads.get((priority, request))
        surplus = own is not None and (own.sequences >= slots or own.tokens >= context)
        if (key := (priority, surplus, slots)) not in self._ahead:
            self._ahead[key] = self._load_ahead(priority, surplus, slots, context)
        return self._can_queue(*self._ahead[key])

    def _load_ahead(
        self, priority: int, surplus: bool, slots: int, context: int
    ) -> tuple[int, int]:
        sequences = tokens = 0
        for (theirs, _), load in self.loads.items():
            if theirs < priority or (theirs == priority and surplus):
                sequences += load.sequences
                tokens += load.tokens
            elif theirs == priority:
                sequences += min(load.sequences, slots)
                tokens += min(load.tokens, max(context, load.tokens // load.jobs))
        return sequences, tokens

    def _can_queue(self, sequences: int, tokens: int) -> bool:
        max_running = self.stats.max_num_seqs
        spare_slots = max(MIN_SPARE_SLOTS, max_running // 4)
        return sequences < max_running + spare_slots and tokens < 2 * self.pool_tokens

    @property
    def pool_tokens(self) -> int:
        return self.hardware.blocks_total * self.identity.block_size

    @property
    def state(self) -> str:
        if self.lost_at_s is not None:
            return "lost"
        if self.draining:
            return "draining"
        return "ready" if self.ready else "starting"

    @property
    def speculates(self) -> bool:
        return bool(self.hardware.speculative_method)

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "role": self.role,
            "state": self.state,
            "kernels": self.identity.kernels,
            "dtype": self.identity.dtype,
            "block_size": self.identity.block_size,
            "quantization": self.identity.quantization,
            "kv_cache_dtype": self.identity.kv_cache_dtype,
            "arithmetic": self.identity.arithmetic,
            "kv_dtype": self.identity.kv_dtype,
            "tensor_parallel_size": self.hardware.parallel_size,
            **asdict(self.hardware),
            "followers": [asdict(rank) for rank in self.hardware.followers],
            **to_builtins(self.stats, str_keys=True),
            **({"speculation": DraftCounts.of(self.stats).describe()} if self.speculates else {}),
        }


class WorkerRegistry:
    def __init__(self, model: ModelInfo) -> None:
        self.by_peer: dict[bytes, WorkerHandle] = {}
        self.max_model_len = model.spec.max_positions
        self.identity: m.Identity | None = None  # that of the last worker to join
        self.max_drafts = 0  # of any worker that has joined; 0: none of them speculated
        self._model = model
        self._lost: deque[WorkerHandle] = deque(maxlen=LOST_SHOWN)

    def all(self) -> list[WorkerHandle]:
        return list(self.by_peer.values())

    def working(self, role: Role | None = None) -> list[WorkerHandle]:
        return [w for w in self.by_peer.values() if w.takes_work and role in (None, w.role)]

    def refusal_reason(self, identity: m.Identity, answers_begun: bool) -> str | None:
        """Why a worker may not join.

        Fields that the checkpoint leaves open must be those of the workers that are still at
        work, and of those that wrote the first part of an unfinished answer.
        """
        if identity.model != self._model.fingerprint:
            return (
                f"model differs: the cluster serves {self._model.name}. A worker needs the same "
                "files, --revision and --hf-overrides"
            )
        at_work = any(not worker.dismissed for worker in self.by_peer.values())
        binding = self.identity if at_work or answers_begun else None
        ours, theirs = asdict(binding or identity), asdict(identity)
        ours["tokenizer"] = self._model.tokenizer_digest
        ours["token_limit"] = self._model.token_limit
        ours["eos_token_ids"] = tuple(sorted(self._model.eos_token_ids))
        for name in ours:
            if ours[name] != theirs[name]:
                reason = f"{name} differs: the worker has {theirs[name]}, the cluster {ours[name]}"
                if binding is not None and not at_work:
                    reason += ", whose unfinished answers wait for a worker"
                return reason + (_ARITHMETIC_ADVICE if name == "arithmetic" else "")
        return None

    def rounding_difference(self, hardware: m.Hardware) -> str | None:
        """What makes a new worker round differently from a present one. It may still join."""
        for worker in self.by_peer.values():
            for name in ("processor", "parallel_size"):
                ours, theirs = getattr(worker.hardware, name), getattr(hardware, name)
                if ours != theirs:
                    return f"its {name} is {theirs}, and that of worker {worker.id} is {ours}"
        return None

    def add(self, worker: WorkerHandle) -> None:
        self.by_peer[worker.peer] = worker
        if retention := self._model.spec.pools.retention:
            worker.bounded_cache = BoundedCache(retention, worker.identity.block_size)
        self.identity = worker.identity
        self.max_drafts = max(self.max_drafts, worker.hardware.max_drafts)
        self._update_max_model_len()

    def remove(self, worker: WorkerHandle, now_s: float) -> None:
        del self.by_peer[worker.peer]
        worker.unreachable = True
        worker.cache = set()
        if worker.bounded_cache is not None:
            worker.bounded_cache.keys.clear()
        if not worker.dismissed:
            worker.lost_at_s = now_s
            worker.stats = replace(worker.stats, **dict.fromkeys(_GAUGES, 0))
            self._lost.append(worker)
        self._update_max_model_len()

    def recently_lost(self, now_s: float) -> list[WorkerHandle]:
        return [w for w in self._lost if now_s - (w.lost_at_s or 0.0) < LOST_SHOWN_S]

    def _update_max_model_len(self) -> None:
        # The smallest, so that a request can fail over to any worker.
        self.max_model_len = min(
            (w.hardware.max_model_len for w in self.by_peer.values()), default=self.max_model_len
        )
