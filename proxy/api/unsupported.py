"""Fields of OpenAI's and vLLM's that are refused, each with the values that ask for nothing."""

from collections.abc import Mapping
from types import MappingProxyType

from kvrelay.proxy.api.requests import ChatRequest, CompletionRequest, TokenizeRequest

Neutral = Mapping[str, tuple[object, ...]]  # null is neutral for every field

_TEMPLATE: Neutral = {
    "chat_template": (),
    "documents": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
}

_GENERATION: Neutral = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "early_stopping": (False,),
    "ec_transfer_params": ({},),
    "guided_decoding_backend": ("auto", "guidance"),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "spaces_between_special_tokens": (True, False),
    "stream_interval": (1,),
    "structural_tag": (),
    "thinking_token_budget": (),
    "truncate_prompt_tokens": (),
    "truncation_side": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}

_COMPLETION: Neutral = {"prompt_embeds": (), "suffix": ("",)}

_CHAT: Neutral = {
    "audio": (),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "prompt_cache_options": ({}, {"mode": "implicit"}),
    "prompt_cache_retention": ("in_memory", "in-memory"),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}

UNSUPPORTED: Mapping[type, Neutral] = MappingProxyType(
    {
        CompletionRequest: {**_GENERATION, **_COMPLETION},
        ChatRequest: {**_GENERATION, **_TEMPLATE, **_CHAT},
        TokenizeRequest: _TEMPLATE,
    }
)
