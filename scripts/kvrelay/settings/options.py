"""The flags, in groups that several commands share."""

from typing import Annotated, Any, Literal

from msgspec import Struct
from typer import Option
from typer.models import OptionInfo

from kvrelay.common.config import Kernels, SchedulingPolicy

DEFAULT_CLUSTER_ADDRESS = "127.0.0.1:8100"


def _flag(panel: str, text: str, *names: str, **limits: Any) -> OptionInfo:
    info: OptionInfo = Option(*names, help=text, rich_help_panel=panel, **limits)
    return info


def _count(panel: str, text: str, least: int = 1) -> OptionInfo:
    return _flag(panel, text, min=least, show_default=False)


LoadFormat = Annotated[
    Literal["auto", "safetensors", "dummy"],
    _flag("Model", "dummy: seeded random weights, from a config alone."),
]
ClusterSecret = Annotated[
    str | None,
    _flag(
        "Cluster",
        "Authenticates and encrypts the control plane. Needed off loopback.",
        envvar="KVRELAY_CLUSTER_SECRET",
    ),
]
_ForRole = Annotated[int | None, _count("Budgets by role", "For this role alone.")]
_ThresholdForRole = Annotated[int | None, _count("Budgets by role", "For this role alone.", 0)]


class EngineOptions(Struct, frozen=True, kw_only=True):
    """One worker's engine."""

    device: Annotated[
        Literal["auto", "cuda", "cpu"], _flag("Device", "auto: a GPU if there is one.")
    ] = "auto"
    kernels: Annotated[Kernels, _flag("Device", "auto: triton on a GPU, cpu on a CPU.")] = "auto"
    threads: Annotated[
        int | None, _count("Device", "For each rank on a CPU. Default: an even share of the cores.")
    ] = None
    enforce_eager: Annotated[bool, _flag("Device", "Use no CUDA graphs.", "--enforce-eager")] = (
        False
    )
    deterministic: Annotated[
        bool, _flag("Device", "Make a GPU exact, as the CPU always is.", "--deterministic")
    ] = False
    compile: Annotated[
        bool, _flag("Device", "Put the reference kernels through torch.compile.", "--compile")
    ] = False

    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        _flag("Model", "Of the weights. auto: the checkpoint's."),
    ] = "auto"
    max_model_len: Annotated[
        int | None, _count("Model", "Default: the model's, or what the pool holds.", 2)
    ] = None
    tensor_parallel_size: Annotated[
        int | None, _count("Model", "Ranks in each worker, one on each GPU. Default: 1.")
    ] = None
    quantization: Annotated[
        str | None, _flag("Model", "int8: weights in 8 bits, made at load.")
    ] = None

    block_size: Annotated[int, _flag("KV pool", "Tokens; a power of two up to 256.")] = 16
    num_blocks: Annotated[int | None, _count("KV pool", "Default: sized from memory.")] = None
    gpu_memory_utilization: Annotated[
        float | None, _flag("KV pool", "The share of a GPU that its workers take. Default: 0.9.")
    ] = None
    enable_prefix_caching: Annotated[bool, _flag("KV pool", "Reuse computed prefixes.")] = True
    kv_cache_dtype: Annotated[str, _flag("KV pool", "auto, or fp8 for 8 bits an element.")] = "auto"

    scheduling_policy: Annotated[
        SchedulingPolicy, _flag("Budgets", "priority: by a request's priority, lower first.")
    ] = "fcfs"
    max_num_seqs: Annotated[int | None, _count("Budgets", "Sequences at once.")] = None
    max_num_batched_tokens: Annotated[int | None, _count("Budgets", "Tokens in a step.")] = None
    long_prefill_token_threshold: Annotated[
        int | None, _count("Budgets", "One prompt's tokens in a step; 0: no limit.", 0)
    ] = None


class WorkerOptions(Struct, frozen=True, kw_only=True):
    """What an engine needs beyond that to be part of a cluster."""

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
        _flag("Cluster", "The address that peers send KV to. Default: the one facing the proxy."),
    ] = None
    max_links: Annotated[
        int | None,
        _count("Cluster", "Links to leave GPU memory for. Default: 4, or the peers at start."),
    ] = None
    step_timeout: Annotated[
        float, _flag("Cluster", "Seconds after which a step counts as hung.", min=0.1)
    ] = 300.0


class ProxyOptions(Struct, frozen=True, kw_only=True):
    host: Annotated[str, _flag("HTTP", "The address to serve on.")] = "127.0.0.1"
    port: Annotated[int, _flag("HTTP", "0 picks a free one.", min=0, max=65535)] = 8000
    api_key: Annotated[
        str | None, _flag("HTTP", "Require this bearer token.", envvar="KVRELAY_API_KEY")
    ] = None
    served_model_name: Annotated[
        list[str] | None, _flag("HTTP", "The model's name in the API. May be repeated.")
    ] = None
    chat_template: Annotated[
        str | None, _flag("HTTP", "A Jinja template, or the path of a file that holds one.")
    ] = None
    max_requests: Annotated[
        int, _flag("HTTP", "Open requests past which new ones get 429.", min=1)
    ] = 4096

    kv_transport: Annotated[
        Literal["auto", "nccl", "gloo"], _flag("Cluster", "auto: NCCL between GPUs, else gloo.")
    ] = "auto"
    disaggregate: Annotated[
        Literal["always", "auto"],
        _flag("Cluster", "auto: a decode worker prefills for itself when little is uncached."),
    ] = "always"
    local_prefill_tokens: Annotated[
        int | None, _count("Cluster", "How little that is. Default: 128.")
    ] = None
    routing: Annotated[
        Literal["cache", "round-robin"], _flag("Cluster", "cache: by cached prefix and load.")
    ] = "cache"
    rebalance: Annotated[
        bool, _flag("Cluster", "Change workers' roles to follow the load.", "--rebalance")
    ] = False
    rebalance_window: Annotated[
        float | None, _flag("Cluster", "Seconds of load behind each change. Default: 10.", min=1)
    ] = None
    worker_timeout: Annotated[
        float, _flag("Cluster", "Seconds of silence after which a worker is given up.", min=1)
    ] = 8.0
    no_worker_timeout: Annotated[
        float, _flag("Cluster", "Seconds that a request waits when there is no worker.", min=0)
    ] = 60.0
    max_tries: Annotated[
        int, _flag("Cluster", "Workers that may die in a row under one request.", min=1)
    ] = 5
