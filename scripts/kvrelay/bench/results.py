"""The result format, and the one loader for it.

Files of version 1 must open in every later release. So a new field needs a default, and any
other change needs a new version and a conversion in `load_result`.
"""

import bisect
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from kvrelay.common.errors import ConfigError

FORMAT_VERSION = 1

# cut: the load itself hung up, as planned. cancelled: the run was stopped early.
Status = Literal["completed", "failed", "cut", "cancelled"]
# What the server reported of its tokens: each chunk's count, only their total, or nothing.
Counted = Literal["each", "total", "none"]
Group = Literal["main", "background"]


class Breakdown(Struct, kw_only=True):
    """The server's own account of a request. A copy of the proxy's type, which may change."""

    queue_ms: float = 0.0
    decode_wait_ms: float = 0.0
    prefill_ms: float = 0.0
    transfer_ms: float = 0.0
    transfer_exposed_ms: float = 0.0
    decode_ms: float = 0.0
    kv_bytes: int = 0
    workers: list[str] = []
    attempts: int = 0


class Record(Struct, kw_only=True):
    """One request. Times count from the start of its run."""

    group: Group = "main"
    conversation: int = 0
    turn: int = 0
    status: Status = "cancelled"
    error: str | None = None
    due_s: float = 0.0
    held_s: float = 0.0  # by --max-concurrency
    sent_s: float = 0.0
    ended_s: float = 0.0
    asked_input_tokens: int = 0
    asked_output_tokens: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    counted: Counted = "each"
    chunk_s: list[float] = []
    chunk_tokens: list[int] = []
    breakdown: Breakdown | None = None
    draft_tokens: int = 0  # this and the next: where the server reports them for each request
    accepted_tokens: int = 0
    entry: str | None = None  # the place of its prompt in a dataset
    answer_hash: str | None = None  # of the text, for a dataset's prompt

    @property
    def served(self) -> bool:
        return self.status in ("completed", "cut")

    @property
    def ttft_ms(self) -> float | None:
        return 1000 * (self.chunk_s[0] - self.sent_s) if self.chunk_s else None

    @property
    def later_tokens(self) -> int:
        """Those that came after the first. Any that came with it were made within the TTFT."""
        if not self.chunk_s or self.chunk_s[-1] == self.chunk_s[0]:
            return 0
        chunks = bisect.bisect_right(self.chunk_s, self.chunk_s[0])
        with_first = sum(self.chunk_tokens[:chunks]) if self.counted == "each" else chunks
        return max(0, self.output_tokens - with_first)

    @property
    def tpot_ms(self) -> float | None:
        tokens = self.later_tokens
        return 1000 * (self.chunk_s[-1] - self.chunk_s[0]) / tokens if tokens else None


class Stats(Struct, frozen=True):
    count: int
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Limits(Struct, frozen=True):
    ttft_ms: float
    tpot_ms: float
    gap_ms: float | None = None

    def __str__(self) -> str:
        gap = "" if self.gap_ms is None else f", every gap ≤ {self.gap_ms:g} ms"
        return f"TTFT ≤ {self.ttft_ms:g} ms, TPOT ≤ {self.tpot_ms:g} ms{gap}"


class Goodput(Struct, frozen=True, kw_only=True):
    limits: Limits
    share: float  # the fraction of the requests that met every limit
    requests_per_s: float
    limit_factor: float | None  # the limits times this are what 90% met; None: no factor would do


class Interference(Struct, frozen=True, kw_only=True):
    start_s: float
    end_s: float
    gap_ms: Stats | None  # of the chats
    ttft_ms: Stats | None  # of the long prompts


class BreakdownFigures(Struct, frozen=True, kw_only=True):
    phases_ms: dict[str, Stats]
    kv_bytes: int
    requests_by_worker: dict[str, int]
    retried: int


class Drafting(Struct, frozen=True, kw_only=True):
    """What a server that speculates did during a run."""

    draft_tokens: int
    accepted_tokens: int
    acceptance: float | None  # None: it drafted nothing
    tokens_per_step: float | None  # of one stream, over its steps with drafts and without
    accepted_by_position: dict[int, int] = {}

    @classmethod
    def of(
        cls,
        *,
        draft_tokens: int,
        accepted_tokens: int,
        stream_steps: int,
        accepted_by_position: dict[int, int],
    ) -> "Drafting":
        return cls(
            draft_tokens=draft_tokens,
            accepted_tokens=accepted_tokens,
            acceptance=accepted_tokens / draft_tokens if draft_tokens else None,
            tokens_per_step=1 + accepted_tokens / stream_steps if stream_steps > 0 else None,
            accepted_by_position=accepted_by_position,
        )


class Figures(Struct, kw_only=True):
    completed: int
    failed: int
    cancelled: int
    duration_s: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    ttft_ms: Stats | None
    second_token_ms: Stats | None
    itl_ms: Stats | None
    tpot_ms: Stats | None
    e2e_ms: Stats | None
    goodput: Goodput
    errors: dict[str, int]
    interference: Interference | None = None
    breakdown: BreakdownFigures | None = None
    burst_gap_ms: Stats | None = None
    stream_tokens_per_s: float | None = None
    drafting: Drafting | None = None  # None: the server gave no figures of drafts


class Run(Figures, kw_only=True, tag="run", tag_field="kind"):
    """One load against one server."""

    format_version: int = FORMAT_VERSION
    label: str  # the server or the shape
    load: str
    offered_rate: float | None  # a second; None: not an open loop
    started_at: str
    simulated: bool = False  # its figures are estimates
    stopped: str | None = None  # why it ended early
    warnings: list[str] = []
    send_lag_ms: Stats | None = None
    loop_lag_ms: Stats | None = None
    settings: dict[str, Any] = {}
    server: dict[str, Any] = {}
    hardware: dict[str, Any] = {}
    requests: list[Record] = []

    @property
    def has_real_prompts(self) -> bool:
        return any(record.entry for record in self.requests)

    @property
    def drafted(self) -> bool:
        return self.drafting is not None and self.drafting.draft_tokens > 0

    @property
    def speculative_methods(self) -> list[str]:
        """Of the server's workers, which only kvrelay reports."""
        methods = (worker.get("speculative_method") for worker in self.server.get("workers") or [])
        return sorted({str(method) for method in methods if method})


class Series(Struct, kw_only=True, tag="series", tag_field="kind"):
    """Several runs: repeats, the rates of a sweep, or the shapes of a comparison."""

    format_version: int = FORMAT_VERSION
    purpose: Literal["bench", "compare"]
    swept: bool = False
    stopped: str | None = None
    not_run: dict[str, str] = {}  # shapes that could not serve, and why
    highest_rate: dict[str, float | None] = {}  # by label, if swept
    best: str | None = None  # the label of the shape that served the limits best
    medians: dict[str, Figures] = {}  # by label, over the rounds of a comparison that is no sweep
    runs: list[Run] = []

    @property
    def simulated(self) -> bool:
        return any(run.simulated for run in self.runs)

    def by_label(self) -> dict[str, list[Run]]:
        groups: dict[str, list[Run]] = {}
        for run in self.runs:
            groups.setdefault(run.label, []).append(run)
        return groups


Result = Run | Series


class _Header(Struct):
    format_version: int


def load_result(path: Path) -> Result:
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        version = msgspec.json.decode(data, type=_Header).format_version
        if version != FORMAT_VERSION:
            raise ConfigError(
                f"{path} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}: open it with a later one"
            )
        result: Result = msgspec.json.decode(data, type=Result)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"{path} is not a result of `kvrelay bench`: {error}") from None
    for run in result.runs if isinstance(result, Series) else [result]:
        if any(len(record.chunk_s) != len(record.chunk_tokens) for record in run.requests):
            raise ConfigError(f"{path} is damaged: chunk_s and chunk_tokens differ in length")
    return result
