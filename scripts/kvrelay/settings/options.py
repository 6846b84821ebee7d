"""The flags, in groups that several commands share."""

from typing import Annotated, Any, Literal

from msgspec import Struct
from typer import Option
from typer.models import OptionInfo

from kvrelay.common.config import (
    DEFAULT_BLOCK_SIZE,
    DEFAULT_DISAGGREGATE,
    DEFAULT_GPU_MEMORY_UTILIZATION,
    DEFAULT_LOCAL_PREFILL_TOKENS,
    DEFAULT_MAX_REQUESTS,
    DEFAULT_MAX_TRIES,
    DEFAULT_NO_WORKER_TIMEOUT_S,
    DEFAULT_REBALANCE_WINDOW_S,
    DEFAULT_ROUTING,
    DEFAULT_WORKER_TIMEOUT_S,
    Disaggregate,
    Kernels,
    RoutingPolicy,
    SchedulingPolicy,
)

LoadFormatName = Literal["auto", "safetensors", "dummy"]
KvTransportName = Literal["auto", "nccl", "gloo"]

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
DEFAULT_CLUSTER_ADDRESS = f"{DEFAULT_HOST}:8100"
DEFAULT_LOAD_FORMAT: LoadFormatName = "auto"
DEFAULT_KV_TRANSPORT: KvTransportName = "auto"
DEFAULT_PARALLEL_SIZE = 1
DEFAULT_LINKS = 4
API_KEY_VARIABLE = "KVRELAY_API_KEY"


def flag(panel: str, text: str, *names: str, **limits: Any) -> OptionInfo:
    info: OptionInfo = Option(*names, help=text, rich_help_panel=panel, **limits)
    return info


def _count(panel: str, text: str, least: int = 1) -> OptionInfo:
    return flag(panel, text, min=least, show_default=False)


LoadFormat = Annotated[
    LoadFormatName,
    flag("Model", "dummy: seeded random weights, from a config alone."),
]
ClusterSecret = Annotated[
    str | None,
    flag(
        "Cluster",
        "Authenticates and encrypts the control plane. Needed off loopback.",
        envvar="KVRELAY_CLUSTER_SECRET",
    ),
]
ServerUrl = Annotated[str, Option(help="The server, with or without /v1.")]
ServerApiKey = Annotated[str | None, Option(help="The server's API key.", envvar=API_KEY_VARIABLE)]
_ForRole = Annotated[
    int | None, _count("Budgets by role", "Overrides the general flag for this role.")
]
_ThresholdForRole = Annotated[
    int | None, _count("Budgets by role", "Overrides the general flag for this role.", 0)
]


class EngineOptions(Struct, frozen=True, kw_only=True):
    """One worker's engine."""

    device: Annotated[
        Literal["auto", "cuda", "cpu"], flag("Device", "auto: a GPU if there is one.")
    ] = "auto"
    kernels: Annotated[Kernels, flag("Device", "auto: triton on a GPU, cpu on a CPU.")] = "auto"
    threads: Annotated[
        int | None,
        _count("Device", "Threads for each rank on a CPU. Default: workers share all the cores."),
    ] = None
    enforce_eager: Annotated[bool, flag("Device", "Use no CUDA graphs.", "--enforce-eager")] = False
    deterministic: Annotated[
        bool,
        flag(
            "Device",
            "Make results on a GPU batch-invariant, as they always are on the CPU.",
            "--deterministic",
        ),
    ] = False
    compile: Annotated[
        bool, flag("Device", "Put the reference kernels through torch.compile.", "--compile")
    ] = False

    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        flag(
            "Model",
            "The type of weights, activations and KV. auto: the checkpoint's, but float32 on a CPU "
            "with no fast dot products for that.",
        ),
    ] = "auto"
    max_model_len: Annotated[
        int | None,
        _count("Model", "The context length. Default: the model's, or what the KV pool holds.", 2),
    ] = None
    tensor_parallel_size: Annotated[
        int | None,
        _count(
            "Model", f"Ranks in each worker, one on each GPU. Default: {DEFAULT_PARALLEL_SIZE}."
        ),
    ] = None
    quantization: Annotated[
        str | None,
        flag(
            "Model",
            "int8 or fp8: quantize the weights while they load. w8a8: int8 activations too.",
        ),
    ] = None

    speculative_config: Annotated[
        str | None,
        flag(
            "Model",
            "Speculative decoding, which changes no token. A JSON object, such as "
            """'{"method": "ngram", "num_speculative_tokens": 8}' or """
            """'{"model": "DRAFT_MODEL", "num_speculative_tokens": 5}'.""",
        ),
    ] = None

    block_size: Annotated[
        int, flag("KV pool", "Tokens in a KV block: a power of two up to 256.")
    ] = DEFAULT_BLOCK_SIZE
    num_blocks: Annotated[
        int | None, _count("KV pool", "KV blocks in each worker. Default: sized from memory.")
    ] = None
    num_bounded_blocks: Annotated[
        int | None,
        _count(
            "KV pool",
            "Blocks in each worker's pool of attention windows or recurrent states, for a model "
            "that has one. Default: to suit the KV pool.",
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float | None,
        flag(
            "KV pool",
            "The fraction of a GPU's memory that its workers take. "
            f"Default: {DEFAULT_GPU_MEMORY_UTILIZATION}.",
        ),
    ] = None
    enable_prefix_caching: Annotated[bool, flag("KV pool", "Reuse computed prefixes.")] = True
    kv_cache_dtype: Annotated[str, flag("KV pool", "The KV cache's data type: auto or fp8.")] = (
        "auto"
    )

    scheduling_policy: Annotated[
        SchedulingPolicy, flag("Budgets", "priority: by a request's priority, lower first.")
    ] = "fcfs"
    max_num_seqs: Annotated[
        int | None, _count("Budgets", "The most sequences that run at once.")
    ] = None
    max_num_batched_tokens: Annotated[
        int | None, _count("Budgets", "The most tokens in a step.")
    ] = None
    long_prefill_token_threshold: Annotated[
        int | None, _count("Budgets", "The most tokens of one prompt in a step; 0: no limit.", 0)
    ] = None


class WorkerOptions(Struct, frozen=True, kw_only=True):
    """What a worker in a cluster needs beside its EngineOptions."""

    target_gap_ms: Annotated[
        float | None,
        flag(
            "Budgets",
            "The longest gap between a stream's tokens that prefill may cause; 0: no target. "
            "Default: one that suits the measured decode step.",
            min=0,
        ),
    ] = None
    prefill_max_num_seqs: _ForRole = None
    prefill_max_num_batched_tokens: _ForRole = None
    prefill_long_prefill_token_threshold: _ThresholdForRole = None
    prefill_tensor_parallel_size: _ForRole = None
    decode_max_num_seqs: _ForRole = None
    decode_max_num_batched_tokens: _ForRole = None
    decode_long_prefill_token_threshold: _ThresholdForRole = None
    decode_tensor_parallel_size: _ForRole = None

    link_host: Annotated[
        str | None,
        flag("Cluster", "The address that peers send KV to. Default: the one facing the proxy."),
    ] = None
    max_links: Annotated[
        int | None,
        _count(
            "Cluster",
            f"KV links to leave GPU memory for. Default: {DEFAULT_LINKS}, "
            "or one for each other worker at start-up if that is more.",
        ),
    ] = None
    step_timeout: Annotated[
        float, flag("Cluster", "Seconds after which a step counts as hung.", min=0.1)
    ] = 300.0


class ProxyOptions(Struct, frozen=True, kw_only=True):
    host: Annotated[str, flag("HTTP", "The address to serve on.")] = DEFAULT_HOST
    port: Annotated[
        int, flag("HTTP", "The port to serve on. 0 picks a free one.", min=0, max=65535)
    ] = DEFAULT_PORT
    api_key: Annotated[
        str | None,
        flag("HTTP", "Require this bearer token, or one of several.", envvar=API_KEY_VARIABLE),
    ] = None
    # The keys that follow the first one after --api-key.
    more_api_keys: Annotated[list[str] | None, Option(hidden=True)] = None
    served_model_name: Annotated[
        list[str] | None, flag("HTTP", "The model's name in the API, or several.")
    ] = None
    chat_template: Annotated[
        str | None, flag("HTTP", "A Jinja template, or the path of a file that holds one.")
    ] = None
    max_requests: Annotated[
        int, flag("HTTP", "Unfinished prompts past which new ones get 429.", min=1)
    ] = DEFAULT_MAX_REQUESTS

    kv_transport: Annotated[
        KvTransportName, flag("Cluster", "auto: NCCL between GPUs, else gloo.")
    ] = DEFAULT_KV_TRANSPORT
    disaggregate: Annotated[
        Disaggregate,
        flag("Cluster", "auto: each prompt is prefilled where its first token will come soonest."),
    ] = DEFAULT_DISAGGREGATE
    local_prefill_tokens: Annotated[
        int | None,
        _count(
            "Cluster",
            "With --disaggregate auto, a decode worker always prefills a prompt of which it "
            f"lacks at most this many tokens. Default: {DEFAULT_LOCAL_PREFILL_TOKENS}.",
        ),
    ] = None
    routing: Annotated[RoutingPolicy, flag("Cluster", "cache: by cached prefix and load.")] = (
        DEFAULT_ROUTING
    )
    rebalance: Annotated[
        bool, flag("Cluster", "Change workers' roles to follow the load.", "--rebalance")
    ] = False
    rebalance_window: Annotated[
        float | None,
        flag(
            "Cluster",
            "With --rebalance, the seconds of load that each decision looks at. "
            f"Default: {DEFAULT_REBALANCE_WINDOW_S:g}.",
            min=1,
        ),
    ] = None
    worker_timeout: Annotated[
        float, flag("Cluster", "Seconds of silence after which a worker counts as lost.", min=1)
    ] = DEFAULT_WORKER_TIMEOUT_S
    no_worker_timeout: Annotated[
        float, flag("Cluster", "Seconds that a request waits when there is no worker.", min=0)
    ] = DEFAULT_NO_WORKER_TIMEOUT_S
    max_tries: Annotated[
        int,
        flag(
            "Cluster", "A request fails once this many workers in a row have died under it.", min=1
        ),
    ] = DEFAULT_MAX_TRIES
