"""Settings, as plain data that one process can hand to another."""

from typing import Any, Literal

from msgspec import Struct

from kvrelay.common.checkpoint.formats import Quantization
from kvrelay.common.errors import ConfigError as ConfigError  # the documented path
from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.spec import DType, ModelSpec

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Role = Literal["prefill", "decode", "colocated"]
Kernels = Literal["auto", "triton", "cpu", "reference"]
Transport = Literal["nccl", "gloo"]
SchedulingPolicy = Literal["fcfs", "priority"]
KvCacheDType = Literal["auto", "fp8"]

# The values of --generation-config that are not folders. Both take the checkpoint's EOS ids.
OWN_GENERATION_CONFIG = ("auto", "vllm")


class ModelSource(Struct, frozen=True, kw_only=True):
    """What decides, beside a model's name, which files are read and how."""

    revision: str | None = None
    download_dir: str | None = None  # None: the hub's usual cache
    tokenizer: str | None = None  # a hub name or a folder; None: the model's
    tokenizer_revision: str | None = None
    hf_overrides: dict[str, Any] = {}
    generation_config: str = "auto"  # "vllm": no sampling defaults. Anything else is a folder


class ModelInfo(Struct, frozen=True, kw_only=True):
    """A checkpoint that has been found and checked."""

    name: str  # as the user gave it
    spec: ModelSpec
    weights_dir: str | None  # None: seeded random weights, the same in every process
    tokenizer_dir: str  # holds a tokenizer.json
    tokenizer_digest: str  # of that file
    token_limit: int  # ids from here to spec.vocab_size are padding, and are never sampled
    eos_token_ids: tuple[int, ...]
    special_token_ids: tuple[int, ...] = ()  # by tokenizer.json or tokenizer_config.json
    # What generation_config.json sets of temperature, top_k, top_p, min_p, repetition_penalty
    # and max_new_tokens.
    sampling_defaults: dict[str, float]
    fingerprint: str  # equal for one checkpoint wherever it is stored and whatever it is called
    weights_digest: str = ""  # the part of the fingerprint that the files in weights_dir give
    source: ModelSource = ModelSource()  # with `name`, finds the model again on another host
    # What the operator sets for every request. Only the proxy reads these.
    max_output_tokens: int | None = None  # a request that asks for more gets this many
    template_defaults: dict[str, Any] = {}  # a request's chat_template_kwargs win over them
    seed: int | None = None  # of the seeds of requests that give none; None: the system's entropy
    tool_call_parser: str = ""  # by vLLM's name; empty: the chat template's own
    reasoning_parser: str = ""


Disaggregate = Literal["always", "auto"]
RoutingPolicy = Literal["cache", "round-robin"]

# The defaults that a flag shares with the settings below.
DEFAULT_BLOCK_SIZE = 16
DEFAULT_GPU_MEMORY_UTILIZATION = 0.9
DEFAULT_DISAGGREGATE: Disaggregate = "always"
DEFAULT_LOCAL_PREFILL_TOKENS = 128
DEFAULT_ROUTING: RoutingPolicy = "cache"
DEFAULT_REBALANCE_WINDOW_S = 10.0
DEFAULT_MAX_REQUESTS = 4096
DEFAULT_MAX_TRIES = 5
DEFAULT_WORKER_TIMEOUT_S = 8.0
DEFAULT_NO_WORKER_TIMEOUT_S = 60.0


# A step samples at most this many tokens for the sake of drafts. Each takes a row of logits.
MAX_DRAFT_SAMPLES = 512


class Speculation(Struct, frozen=True, kw_only=True):
    """--speculative-config, checked and with its defaults filled in."""

    method: Literal["ngram", "draft_model"]
    max_drafts: int  # for one sequence in one step
    adaptive: bool = True  # False: as many drafts as there is room for, whether or not they pay
    max_streams: int | None = None  # a step with more decodes than this has no drafts
    min_ngram: int = 1
    max_ngram: int = 4
    drafter: ModelInfo | None = None
    drafter_quantization: Quantization | None = None
    drafter_max_model_len: int | None = None


class RunnerConfig(Struct, frozen=True, kw_only=True):
    """What a worker's model runner is built from. Nothing here changes with the role."""

    model: ModelInfo
    device: str = "cpu"  # or "cuda:N"
    dtype: DType | None = None  # None: the checkpoint's
    kernels: Kernels = "auto"
    block_size: int = DEFAULT_BLOCK_SIZE
    num_blocks: int | None = None  # None: sized from memory
    num_bounded_blocks: int | None = None  # the same, for the pool of windows or recurrent states
    max_model_len: int | None = None  # None: the model's, or what the pool holds if that is less
    max_rows: int = 256  # sequences on the device at once
    max_step_tokens: int = 2048
    threads: int = 1
    shared_cores: int = 0  # if not 0, the CPU core has this many threads, which it lends
    gpu_memory_utilization: float = DEFAULT_GPU_MEMORY_UTILIZATION
    workers_on_device: int = 1  # they split the device's memory evenly
    reserved_bytes: int = 0  # device memory that the KV pool leaves for links and collectives
    enforce_eager: bool = False
    deterministic: bool = False
    compile: bool = False
    shard: Shard = Shard()
    quantization: Quantization | None = None
    kv_cache_dtype: KvCacheDType = "auto"
    max_drafts: int = 0  # that a step may verify for one row

    @property
    def max_samples(self) -> int:
        """The most tokens that one step samples."""
        with_drafts = self.max_rows * (1 + self.max_drafts)
        return max(self.max_rows, min(with_drafts, self.max_step_tokens, MAX_DRAFT_SAMPLES))


class Budget(Struct, frozen=True, kw_only=True):
    """The scheduler's limits on one step. Each role has its own."""

    max_num_seqs: int
    max_num_batched_tokens: int
    long_prefill_token_threshold: int = 0  # the most prompt tokens of one sequence; 0: no limit
    target_gap_s: float | None = None  # None: one that suits the measured decode step; 0: none

    @property
    def max_running(self) -> int:
        """Sequences that may run at once: each needs a token of every step's budget."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)


class ApiConfig(Struct, frozen=True, kw_only=True):
    """The HTTP side of the proxy."""

    model: ModelInfo
    served_model_names: tuple[str, ...]  # all are accepted; responses name the first
    api_key: str | None = None
    more_api_keys: tuple[str, ...] = ()  # accepted as well as `api_key`
    chat_template: str | None = None  # Jinja source that replaces the checkpoint's


class ClusterConfig(Struct, frozen=True, kw_only=True):
    """How the proxy runs its workers."""

    model: ModelInfo
    expected: dict[Role, int] = {}  # workers to wait for at start-up; at least one in any case
    supervised: bool = False  # a launcher replaces the workers that are lost
    kv_transport: Transport | None = None  # None: NCCL between different GPUs, else gloo
    disaggregate: Disaggregate = DEFAULT_DISAGGREGATE
    # Under "auto", the most uncached prompt tokens that a decode worker prefills itself.
    local_prefill_tokens: int = DEFAULT_LOCAL_PREFILL_TOKENS
    keep_short_prompts: bool = True  # a prefill worker may take those too, while decode is scarce
    routing: RoutingPolicy = DEFAULT_ROUTING
    rebalance: bool = False
    rebalance_window_s: float = DEFAULT_REBALANCE_WINDOW_S
    max_requests: int = DEFAULT_MAX_REQUESTS  # prompts that are still to generate
    max_tries: int = DEFAULT_MAX_TRIES
    worker_timeout_s: float = DEFAULT_WORKER_TIMEOUT_S
    no_worker_timeout_s: float = DEFAULT_NO_WORKER_TIMEOUT_S
