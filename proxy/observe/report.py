"""The body of `GET /status`, which `kvrelay status` and the dashboard both show."""

from typing import Literal

from msgspec import Struct

from kvrelay.common.config import DEFAULT_DISAGGREGATE, Disaggregate, Role, Transport

DEFAULT_WINDOW_S = 10.0
SHORTEST_WINDOW_S = 1.0
LONGEST_WINDOW_S = 60.0

Bottleneck = Literal[
    "no workers", "idle", "neither", "prefill", "decode", "link", "colocated", "proxy", "host"
]
Severity = Literal["good", "neutral", "warning", "fault"]


class Verdict(Struct, frozen=True):
    bottleneck: Bottleneck
    headline: str
    evidence: str
    advice: str
    severity: Severity = "warning"


class Latency(Struct, kw_only=True):
    count: int
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None


class Phases(Struct, kw_only=True):
    """How many requests were at each stage, on average."""

    unrouted: float = 0.0
    decode_wait: float = 0.0
    prefill: float = 0.0  # in a prefill queue, or being computed
    transfer: float = 0.0  # prefilled, with KV still on its way
    decode: float = 0.0


class SpeculationReport(Struct, kw_only=True):
    """Over the window."""

    acceptance: float | None  # the fraction of draft tokens that were accepted
    tokens_per_step: float | None  # for a stream, over its steps with drafts and without


class WorkerSpeculation(SpeculationReport, kw_only=True):
    method: str
    drafter: str  # the draft model's name, if it has one
    max_drafts: int
    drafter_busy: float  # the fraction of the time in the draft model's steps


class WorkerReport(Struct, kw_only=True):
    id: str
    role: Role
    state: str
    host: str
    device: str  # rank 0's
    devices: list[str] = []  # one for each rank
    kernels: str
    notices: tuple[str, ...]
    # At its last heartbeat.
    running: int
    waiting: int
    receiving: int = 0  # of those waiting, granted reservations, whose prompts are elsewhere
    max_num_seqs: int
    blocks_total: int
    blocks_held: int
    blocks_reserved: int
    blocks_cached: int
    bounded_kind: str | None = None  # "windows" or "states", if the model has a bounded pool
    bounded_blocks_total: int = 0
    bounded_blocks_held: int = 0
    bounded_blocks_cached: int = 0
    lends_cores: bool = False
    target_gap_ms: float | None = None
    prefill_step_ms: float | None = None  # the time that a step beside its streams may take
    misses_target: bool = False
    # From its step-time model: a step of one stream, and what each prompt token adds to it.
    lone_step_ms: float | None = None
    prompt_token_ms: float | None = None
    # Over the window.
    busy: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    flops_per_s: float
    memory_bytes_per_s: float
    preemptions: int
    speculation: WorkerSpeculation | None = None  # None if it drafts nothing

    @property
    def fullest_pool_held(self) -> float:
        bounded = self.bounded_blocks_held / max(1, self.bounded_blocks_total)
        return max(self.blocks_held / self.blocks_total, bounded)


class ProxyReport(Struct, kw_only=True):
    """Means over the window."""

    busy: float = 0.0  # its event loop's share of one core
    lag_ms: float = 0.0  # how late the loop ran its timers
    cores_used: float = 0.0  # by all its threads
    host_cores: int = 1  # that it may run on
    host_cores_used: float = 0.0  # of those, by every process


class LinkReport(Struct, kw_only=True):
    sender: str
    receiver: str
    transport: Transport
    up: bool
    kv_bytes_per_s: float


class HistoryPoint(Struct, kw_only=True):
    """The latencies of about one second, for the dashboard's charts."""

    age_s: float
    ttft: Latency
    itl: Latency


class Report(Struct, kw_only=True):
    model: str
    healthy: bool
    starting: bool = False
    stopping: bool = False  # it has had SIGTERM, and open requests are finishing
    window_s: float  # the time covered: less than was asked for if the proxy has just started
    verdict: Verdict
    requests_open: int
    requests_running: int = 0  # now, as in `Occupancy`
    requests_waiting: int = 0
    phases: Phases
    requests_per_s: float  # completed
    output_tokens_per_s: float
    prompt_tokens_per_s: float
    cached_share: float | None  # the fraction of prompt tokens that hit a prefix cache
    ttft: Latency
    itl: Latency
    second_gap: Latency
    workers: list[WorkerReport]
    workers_coming: dict[Role, int] = {}  # not joined yet: awaited at start-up, or being replaced
    links: list[LinkReport]
    history: list[HistoryPoint]
    suggestions: list[str] = []
    proxy: ProxyReport | None = None  # None from an older server
    disaggregate: Disaggregate = DEFAULT_DISAGGREGATE
    # Attempts in the window that `auto` kept on one worker.
    prefilled_on_decode: int = 0
    kept_on_prefill: int = 0
    speculation: SpeculationReport | None = None  # of all workers; None if none speculates
