"""vLLM's options that are not ours: other names, those that are met anyway, and those we lack.

Names are in snake case, and serve the command line and `LLM` alike. An option of ours is never
looked up here, so a feature that arrives only needs its option, and its row removed.
"""

import json
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from kvrelay.common.errors import ConfigError
from kvrelay.proxy.api.limits import MAX_LOGPROBS

SHORT_FORMS: Mapping[str, str] = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dpn": "data_parallel_rank",
    "dpr": "data_parallel_start_rank",
    "dpl": "data_parallel_size_local",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "dpm": "data_parallel_multi_port_external_lb",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "n": "nnodes",
    "r": "node_rank",
    "asc": "api_server_count",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "dc": "diffusion_config",
    "O": "optimization_level",
    "h": "help",
}
RENAMED: Mapping[str, str] = {
    "num_gpu_blocks_override": "num_blocks",
    "device_memory_utilization": "gpu_memory_utilization",
}

# The values that ask for what kvrelay does anyway. An option whose values are booleans is a switch.
MET: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        (
            *("enable_chunked_prefill", "async_scheduling", "enable_auto_tool_choice"),
            *("enable_reasoning", "exclude_tools_when_tool_choice_none"),
            *("enable_request_id_headers", "enable_prompt_tokens_details"),
        ),
        (True,),
    ),
    # One value of each allows what kvrelay never does, and the other forbids it.
    **dict.fromkeys(
        (
            *("trust_remote_code", "disable_custom_all_reduce", "disable_cascade_attn"),
            "language_model_only",
        ),
        (True, False),
    ),
    **dict.fromkeys(
        (
            *("pipeline_parallel_size", "data_parallel_size", "data_parallel_size_local"),
            *("decode_context_parallel_size", "prefill_context_parallel_size", "nnodes"),
            *("api_server_count", "stream_interval", "num_scheduler_steps"),
        ),
        (1,),
    ),
    **dict.fromkeys(("swap_space", "cpu_offload_gb", "node_rank", "max_log_len"), (0,)),
    **dict.fromkeys(("task", "runner"), ("auto", "generate")),
    **dict.fromkeys(("tokenizer_mode", "config_format"), ("auto", "hf")),
    "convert": ("auto", "none"),
    "model_impl": ("auto", "vllm"),
    "distributed_executor_backend": ("mp", "uni"),
    "guided_decoding_backend": ("auto", "guidance"),
    "structured_outputs_config": ({"backend": "auto"}, {"backend": "guidance"}),
    "chat_template_content_format": ("auto", "string"),
    "response_role": ("assistant",),
    "max_logprobs": (MAX_LOGPROBS,),
    "logprobs_mode": ("raw_logprobs",),
    "prefix_caching_hash_algo": ("sha256",),
    "preemption_mode": ("recompute",),
    "use_tqdm_on_load": (False,),
    "limit_mm_per_prompt": ({},),  # or a limit of 0 for each kind
}

# The first row with a pattern that matches gives the reason.
_LACKING: tuple[tuple[str, str], ...] = (
    (
        "*lora* *prompt_adapter*",
        "there are no LoRA adapters. Merge the adapter into the weights, and serve those",
    ),
    (
        "pipeline_parallel_size",
        "there is no pipeline parallelism. --tensor-parallel-size splits a model within a host",
    ),
    (
        "data_parallel_* dp_* *_dp_* api_server_count aggregate_engine_logging",
        "one proxy routes to every replica. Ask for replicas with --colocated N, or with "
        "--prefill N --decode N",
    ),
    (
        "*_context_parallel_size dcp_* cp_*",
        "there is no context parallelism. --tensor-parallel-size splits the KV cache by heads",
    ),
    (
        "*expert_parallel *eplb* expert_placement_* all2all_* *_ep *_ep_* *dbo* ubatch_size",
        "there is no expert parallelism. --tensor-parallel-size splits each expert",
    ),
    (
        "distributed_executor_backend nnodes node_rank master_* headless worker_use_ray",
        "a worker's ranks are on one host. For more hosts, use --launcher ray or `kvrelay worker`",
    ),
    ("device_ids", "choose GPUs with --gpus, or with CUDA_VISIBLE_DEVICES"),
    (
        "speculative_[!c]* *_speculative_* spec_* *_spec_decod* ngram_prompt_lookup_*",
        "speculation is set up by the keys of --speculative-config, as in "
        """'{"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_max": 4}'""",
    ),
    (
        "swap_space preemption_mode kv_offloading_*",
        "KV is never swapped to host memory, and a preempted request is recomputed",
    ),
    (
        "*offload*",
        "weights are never offloaded. Use --quantization or --tensor-parallel-size to fit them",
    ),
    (
        "mm_* *_mm_* *media* video_* ec_* limit_mm_per_prompt multi_modal_*",
        "there is no multimodal input, only text",
    ),
    (
        "task runner convert *pooler_config io_processor_plugin diffusion_config",
        "kvrelay only generates text, and has no embedding, scoring or other pooling models",
    ),
    (
        "kv_transfer_config kv_events_config",
        "kvrelay moves KV and tracks caches itself. Use --prefill N --decode N, and --kv-transport",
    ),
    ("kv_cache_memory*", "size the KV pool with --num-blocks or --gpu-memory-utilization"),
    ("calculate_kv_scales kv_cache_dtype_*", "--kv-cache-dtype fp8 is unscaled, in every layer"),
    (
        "compilation_config optimization_level *cudagraph* cuda_graph_* max_seq_len_to_capture",
        "kvrelay chooses its own CUDA graphs, and --enforce-eager turns them off",
    ),
    (
        "guided_decoding_* structured_outputs_config guided_options_request",
        "structured output always uses llguidance, with each request's own options",
    ),
    (
        "attention_* *_backend kernel_config *flashinfer* ir_op_priority",
        "kvrelay has its own kernels, among which --kernels chooses",
    ),
    ("*mamba* *replayssm*", "no model with recurrent state is served"),
    (
        "*_plugin *_cls middleware logits_processor* model_impl code_revision model_class_*",
        "kvrelay runs no plugin, and no code that comes with a model",
    ),
    (
        "tokenizer_mode config_format skip_tokenizer_init tokens_only",
        "a checkpoint is read in Hugging Face's format, with its tokenizer",
    ),
    ("hf_config_path", "change the config with --hf-overrides"),
    ("disable_sliding_window", "change the window with --hf-overrides"),
    ("hf_token", "set HF_TOKEN, or run `hf auth login`"),
    ("quantization_config", "use --quantization int8, w8a8 or fp8"),
    (
        "safetensors_* model_loader_* ignore_patterns *_on_load max_parallel_loading_workers",
        "kvrelay reads safetensors in one way, and downloads only the files that it needs",
    ),
    ("*sleep* weight_transfer_config", "weights stay loaded, and do not change, until it stops"),
    ("enable_prompt_embeds", "a prompt is text or token ids"),
    ("enable_chunked_prefill", "prefill is always chunked, by --max-num-batched-tokens"),
    ("max_num_queued_*", "--max-requests bounds the unfinished prompts"),
    (
        "max_num_partial_prefills max_long_partial_prefills",
        "short prompts go first anyway, and --long-prefill-token-threshold bounds a long one",
    ),
    ("max_logprobs", f"a request may ask for up to {MAX_LOGPROBS} alternatives"),
    ("logprobs_mode", "logprobs are the model's, before penalties and temperature"),
    ("return_tokens_as_token_ids", "set the request's field of that name"),
    ("enable_force_include_usage", "set stream_options.include_usage in the request"),
    ("enable_per_request_metrics", "set return_breakdown in the request"),
    ("trust_request_chat_template", "only the server sets the template, with --chat-template"),
    ("chat_template_content_format", "a template always gets a message's content as a string"),
    ("enable_log_outputs enable_log_deltas max_log_len", "a request's text is never logged"),
    ("log_config_file logging_config", "use --log-level and --log-format"),
    ("collect_detailed_traces", "--otlp-traces-endpoint alone exports a span for each phase"),
    ("uds grpc", "the API is served over HTTP, at --host and --port"),
    ("tool_server", "tools are run by the client"),
    ("ssl_ciphers enable_ssl_refresh", "TLS has Python's ciphers, and reads its files at start-up"),
)

_LENGTHS = ("max_model_len", "max_num_batched_tokens", "long_prefill_token_threshold")
_LENGTH = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)([kmg])|(\d{1,18})([KMG]?)", re.ASCII)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3}


def flag_spelling(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def is_known(name: str) -> bool:
    return name in MET or lacking_reason(name) is not None


def is_switch(name: str) -> bool:
    return name in MET and isinstance(MET[name][0], bool)


def lacking_reason(name: str) -> str | None:
    for patterns, reason in _LACKING:
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return reason
    return None


def refusal(name: str, value: Any, spelled: str) -> str | None:
    """Why a known option cannot have this value. None: it asks for what is done anyway."""
    met = MET.get(name, (False, {}))  # a feature that we lack may be turned off
    if name == "limit_mm_per_prompt" and isinstance(value, dict):
        value = {kind: limit for kind, limit in value.items() if limit != 0}
    # 0 equals False, but is a setting and not a switch.
    if value is None or any(value == m and (value is m or type(m) is not bool) for m in met):
        return None
    reason = lacking_reason(name)
    if is_switch(name):
        state = "off" if met[0] else "on"
        return f"{spelled} cannot be turned {state}{f': {reason}' if reason else ''}"
    if name not in MET:
        return f"{spelled} is not supported: {reason}"
    only = " or ".join(one if isinstance(one, str) else json.dumps(one) for one in met)
    return f"{spelled} is supported only as {only}{f': {reason}' if reason else ''}"


def meant(name: str, ours: Iterable[str]) -> str | None:
    """One of our names, if `name` is so close to it that it can only be a slip."""
    return next(iter(get_close_matches(name, ours, n=1, cutoff=0.9)), None)


def read_value(name: str, value: Any, spelled: str) -> Any:
    """Our value for vLLM's spellings of a length, or of a feature that is off. None: default."""
    text = str(value).strip()
    if name == "quantization" and text.lower() in ("none", ""):
        return None
    if name == "speculative_config" and text.lower() in ("none", "null", "false"):
        return None
    if name == "max_model_len" and text.lower() in ("auto", "-1"):
        return None
    if not (name.endswith(_LENGTHS) and isinstance(value, str)):
        return value
    if found := _LENGTH.fullmatch(text):
        base, suffix = (1000, found[2]) if found[1] else (1024, found[4].lower())
        return int(Decimal(found[1] or found[3]) * base ** _POWERS[suffix])
    try:
        return int(text)
    except ValueError:
        raise ConfigError(
            f"{spelled} takes a length such as 32768, 32K (times 1,024) or 25.6k (times 1,000), "
            f"not {value!r}"
        ) from None
