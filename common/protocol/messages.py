"""The control messages. All go through the proxy, so each worker sees one ordered stream."""

from msgspec import Struct

from kvrelay.common.config import Role, SchedulingPolicy, Transport
from kvrelay.common.protocol.request import Count, Index, Job, Logprobs, Token
from kvrelay.common.protocol.step_times import StepTimes


class Message(Struct, tag=True):
    pass


class Numbered(Message, kw_only=True):
    """Each end of a connection numbers what it sends, so that the other notices a lost message."""

    serial: int = 0  # one more than that of the sender's previous message; 0: not numbered

    def follows(self, serial: int) -> bool:
        return self.serial in (0, serial + 1)


class Identity(Struct, frozen=True, kw_only=True):
    """What all workers of a cluster must agree on. A refusal names the first field that differs."""

    model: str  # the checkpoint's fingerprint
    tokenizer: str  # the digest of its tokenizer.json
    token_limit: Count
    eos_token_ids: tuple[int, ...]  # sorted
    # Every setting that changes the logits is here, except the tensor-parallel size.
    kernels: str
    deterministic: bool  # always true on the C core, which is exact without the flag
    compile: bool
    dtype: str
    quantization: str
    kv_cache_dtype: str
    # What those three flags came to. On a CPU, that depends on the processor.
    weights_dtype: str
    arithmetic: str
    kv_dtype: str
    block_size: Count
    scheduling_policy: SchedulingPolicy
    kv_layout: str  # last, as it follows from others


class Rank(Struct, frozen=True):
    pid: int
    device: str
    device_id: str


class Hardware(Struct, frozen=True, kw_only=True):
    """What a worker has, fixed for its life. The process and the device are its leader's."""

    host: str
    pid: int
    device: str
    device_id: str  # "cpu", or a GPU's UUID
    processor: str  # the GPU's model, or the CPU's architecture and vector instructions
    threads: int
    lends_cores: bool = False  # `threads` is then all the host's cores, which its workers share
    blocks_total: Count
    block_bytes: int  # with each of the model's KV heads once, however the ranks hold them
    max_model_len: Count
    bounded_blocks_total: int = 0  # in the pool of windows or recurrent states
    bounded_block_bytes: int = 0
    notices: tuple[str, ...] = ()
    followers: tuple[Rank, ...] = ()  # ranks 1 and up
    speculative_method: str = ""  # empty: it drafts nothing
    max_drafts: int = 0
    drafter: str = ""  # the draft model's name

    @property
    def parallel_size(self) -> int:
        return 1 + len(self.followers)

    @property
    def ranks(self) -> tuple[Rank, ...]:
        return (Rank(self.pid, self.device, self.device_id), *self.followers)


class Stats(Struct, kw_only=True):
    running: int = 0
    waiting: int = 0
    receiving: int = 0  # of those waiting, the reservations whose prompts are with another worker
    max_num_seqs: Count = 1
    blocks_held: int = 0
    blocks_reserved: int = 0  # of those held, the ones that wait for another worker's KV
    blocks_cached: int = 0
    bounded_blocks_held: int = 0
    bounded_blocks_reserved: int = 0
    bounded_blocks_cached: int = 0
    transfers: int = 0
    max_num_batched_tokens: Count = 1
    step_times: StepTimes | None = None  # None until it has run a step
    target_gap_s: float = 0.0  # for its streams as they are now; 0: it has no target
    prefill_step_s: float = 0.0  # the time that a step beside those streams may take; 0: any
    # The rest count up from the worker's start.
    tokens_prefilled: int = 0
    tokens_decoded: int = 0  # one for each stream in each step, and the drafts that were accepted
    tokens_sampled: int = 0  # after rejected drafts too
    drafts: int = 0  # times that a step verified one or more draft tokens for a stream
    draft_tokens: int = 0
    accepted_tokens: tuple[int, ...] = ()  # by their place in the draft
    drafter_s: float = 0.0  # of `busy_s`, with a step of the draft model in flight
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    preemptions: int = 0
    steps: int = 0
    busy_s: float = 0.0  # with a step in flight
    cpu_s: float = 0.0  # of the whole process
    kv_tokens_read: int = 0  # each entry's context, once a step
    attention_pairs: int = 0  # of a query and a key
    malformed_messages: int = 0


# Membership


class Hello(Numbered):
    id: str
    role: Role
    identity: Identity
    hardware: Hardware
    stats: Stats


class Welcome(Message):
    silence_s: float  # either side gives the other up after this long


class Refused(Message):
    """Every release reads this message, so its fields must never change."""

    reason: str


class Rejoin(Message):
    """The proxy does not know this connection. The worker drops its work and joins anew."""


class Goodbye(Message):
    """The proxy has stopped as it was told to, so losing touch with it is no fault."""


class Missed(Numbered):
    """A message from the proxy was lost. The worker acts on no later one, and awaits `Rejoin`."""


class Ping(Numbered):
    number: int = 0  # other than 0, it asks for a heartbeat at once


class Heartbeat(Numbered):
    stats: Stats
    ping: int = 0


class Draining(Numbered):
    pass


class Dismiss(Numbered):
    """Nothing needs the draining worker any more."""


class SetRole(Numbered):
    role: Role


class CacheChanges(Numbered):
    stored: list[bytes]
    removed: list[bytes]
    bounded: bool = False  # they are the bounded pool's: blocks of windows, or snapshots


# Links


class Listen(Numbered):
    link: int
    transport: Transport
    peer_size: Count = 1  # the other worker's tensor-parallel size


class Listening(Numbered):
    link: int
    address: str


class Connect(Numbered):
    link: int
    transport: Transport
    address: str
    peer_size: Count = 1


class LinkUp(Numbered):
    link: int


class LinkDown(Numbered):
    link: int
    error: str


class CloseLink(Numbered):
    link: int


# Jobs


class Serve(Numbered):
    """Prefill and decode on this worker."""

    job: Job


class Reserve(Numbered):
    """Set aside a running slot and blocks for a job whose KV will arrive over a link."""

    job: Job


class Granted(Numbered):
    job: int
    have: Index  # leading blocks that need not be sent
    have_bounded: Index = 0  # the same, of the bounded blocks that a hand-over carries


class Revoked(Numbered):
    """A reservation has given way to a running stream. The job must start again."""

    job: int


class Prefill(Numbered):
    job: Job
    link: int
    have: Index
    have_bounded: Index = 0


class Prefilled(Numbered):
    """Comes before the job's first token."""

    job: int
    cached_tokens: int
    queue_s: float
    prefill_s: float
    prompt_logprobs: list[Logprobs] | None


class BlockRun(Struct, array_like=True, gc=False):
    """Consecutive blocks of one job."""

    job: int
    first: Index  # in the job's block table, or among the bounded blocks of its hand-over
    count: Count


class Announce(Numbered):
    """A transfer is on its way. Its blocks are always received, even if their job is gone."""

    link: int
    number: int
    runs: list[BlockRun]  # in the order of the transfer's blocks
    bounded: bool = False  # they are all of the bounded pool


class Handover(Numbered):
    """The prompt is prefilled, though some of its blocks may not be announced yet.

    `token` completes the resume record that `Reserve` brought.
    """

    link: int
    job: int
    token: Index
    finished: bool  # the token ended this choice, and only its forks go on


class Arrived(Numbered):
    """The decode worker has all it needs, and the job no longer depends on the link."""

    job: int
    kv_bytes: int
    transfer_s: float  # of a transfer that carried other jobs too, its part by blocks


class Tokens(Numbered):
    tokens: list[Token]


class Failed(Numbered):
    """The job itself is at fault, so another try would fail too."""

    job: int
    reason: str


class Cancel(Numbered):
    job: int
    choice: int | None = None  # None: all of them


ToWorker = (
    Welcome | Refused | Rejoin | Goodbye | Ping | Dismiss | SetRole | Listen | Connect | CloseLink
    | Serve | Reserve | Prefill | Announce | Handover | Cancel
)  # fmt: skip
ToProxy = (
    Hello | Heartbeat | Missed | Draining | CacheChanges | Listening | LinkUp | LinkDown
    | Granted | Revoked | Prefilled | Announce | Handover | Arrived | Tokens | Failed
)  # fmt: skip
