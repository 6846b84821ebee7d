"""Finds out, with a few tiny requests that also warm it up, how a server must be asked."""

import contextlib
import secrets
import time
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from tokenizers import Tokenizer

from kvrelay.bench.client.requests import Client, RequestFailed
from kvrelay.bench.client.stream import AnswerReader
from kvrelay.bench.flags import RunOptions
from kvrelay.bench.loads.load import DatasetUse, Load, PromptSegment, Turn
from kvrelay.bench.loads.prompts import PromptHistory, PromptStyle
from kvrelay.bench.results import Record
from kvrelay.common.errors import ConfigError

# In the order in which they are tried: the second needs the first.
_EXTRAS = (
    "include_usage",
    "continuous_usage_stats",
    "ignore_eos",
    "return_token_ids",
    "return_breakdown",
)
# Servers that are known to keep a run's real prompts from hitting what earlier runs cached, by
# `owned_by` in /v1/models, and the field that does it. Others may take a field and ignore it.
_COLD_CACHE_FIELDS = {"kvrelay": "cache_salt", "vllm": "cache_salt", "llamacpp": "cache_prompt"}
# Ids are drawn from below the first of these that the server takes. The lowest eighth is left
# out, since special tokens and lone bytes sit there.
_ID_CEILINGS = (8000, 1000, 250)
WORKER_FACTS = (
    *("id", "pid", "role", "device", "followers", "kernels", "threads", "quantization"),
    *("blocks_total", "block_size", "block_bytes", "kv_cache_dtype", "arithmetic", "kv_dtype"),
    *("bounded_blocks_total", "bounded_block_bytes", "speculative_method", "drafter", "max_drafts"),
)


def dataset_values(seed: int, cache_salt: str, *, sampled: bool) -> dict[str, Any]:
    """The further extras of a dataset's request, with their values."""
    values = {"seed": seed, "cache_salt": cache_salt, "cache_prompt": False}
    # Servers cut the distribution in different ways by default, and acceptance depends on that.
    return values | {"top_p": 1.0, "top_k": 0, "min_p": 0.0} if sampled else values


@dataclass(frozen=True, kw_only=True)
class Target:
    """A server, and the form of request that it takes."""

    client: Client
    model: str
    context_tokens: int | None
    style: PromptStyle
    owner: str = ""
    shares_prefixes: bool = True  # among the real prompts of one run
    length_field: str = "max_tokens"
    extras: tuple[str, ...] = ()
    workers: tuple[dict[str, Any], ...] = ()
    serve_arguments: tuple[str, ...] = ()  # where the benchmark started the server itself

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.style.chat else "/v1/completions"

    def body(
        self, prompt: dict[str, Any], output_tokens: int, temperature: float, values: dict[str, Any]
    ) -> bytes:
        """Of `values`, those go in that the server takes. The fields of `prompt` override all."""
        body: dict[str, Any] = {"model": self.model, "stream": True, "temperature": temperature}
        body[self.length_field] = output_tokens
        for extra in self.extras:
            if extra in values:
                body[extra] = values[extra]
            elif extra in _EXTRAS:
                (body.setdefault("stream_options", {}) if "usage" in extra else body)[extra] = True
        return msgspec.json.encode(body | prompt)

    def check_fits(self, load: Load) -> None:
        longest = max(load.conversations, key=lambda conversation: conversation.context_tokens)
        if self.context_tokens is None or longest.context_tokens <= self.context_tokens:
            return
        request = "the load's longest request"
        remedy = "lower --input-len and --output-len, or a trace's --input-scale and --output-scale"
        if load.dataset and (real := longest.turns[0].real):
            request = f"{load.dataset.path}, {real.place}: the request"
            remedy = "lower --output-len, or leave long prompts out with --input-len"
        raise ConfigError(
            f"{request} has {longest.context_tokens:,} tokens in and out, and the context "
            f"of {self.client.address.url} is {self.context_tokens:,}: {remedy}"
        )

    def describe(self) -> dict[str, Any]:
        return {
            "url": self.client.address.url,
            "model": self.model,
            "path": self.path,
            "context_tokens": self.context_tokens,
            "prompt_format": "text" if self.style.ids is None else "ids",
            "extras": list(self.extras),
            "shares_prefixes": self.shares_prefixes,
            "starts_cold": _COLD_CACHE_FIELDS.get(self.owner) in self.extras,
            "workers": list(self.workers),
            "serve_arguments": list(self.serve_arguments),
        }


async def find_target(
    client: Client,
    options: RunOptions,
    tokenizer: Tokenizer | None,
    dataset: DatasetUse | None = None,
) -> Target:
    try:
        model, context_tokens, owner = await _find_model(client)
        chat = dataset.chat if dataset else options.endpoint == "chat"
        style = PromptStyle(chat=chat, tokenizer=tokenizer)
        target = Target(
            client=client, model=model, context_tokens=context_tokens, style=style, owner=owner
        )
        target = await _find_request_form(target, "text" if dataset else options.prompt_format)
        target = await _add_extras(target, _dataset_extras(dataset, owner) if dataset else _EXTRAS)
        if target.style.ids is None and tokenizer is None and dataset is None:
            target = await _measure_tokens_per_word(target)
    except RequestFailed as error:
        hint = {
            401: ". Give the server's key with --api-key",
            404: ". Check --url, --model and --endpoint",
        }.get(error.status or 0, "")
        cause = str(error).rstrip(".")
        raise ConfigError(f"cannot benchmark {client.address.url}: {cause}{hint}") from None
    if dataset and dataset.ignore_eos and "ignore_eos" not in target.extras:
        raise ConfigError(f"--ignore-eos: {client.address.url} refuses the field ignore_eos")
    shares_prefixes = "cache_prompt" not in target.extras
    return replace(target, workers=await _find_workers(client), shares_prefixes=shares_prefixes)


def cache_alike(targets: list[Target]) -> list[Target]:
    """llama.cpp can only turn its prefix cache off, so a server beside it gets no hits either."""
    shared = all(target.shares_prefixes for target in targets)
    return [replace(target, shares_prefixes=shared) for target in targets]


def _dataset_extras(dataset: DatasetUse, owner: str) -> tuple[str, ...]:
    usual = (extra for extra in _EXTRAS if extra != "ignore_eos" or dataset.ignore_eos)
    return (*usual, "seed", _COLD_CACHE_FIELDS.get(owner, "cache_salt"), "top_p", "top_k", "min_p")


async def _find_model(client: Client) -> tuple[str, int | None, str]:
    """Its name, its context and its `owned_by`."""
    wanted, listing = client.address.model, None
    try:
        listing = await client.get("/v1/models")
    except RequestFailed as error:
        if wanted is None or error.silent:
            raise
    for entry in _objects(listing, "data"):
        if isinstance(entry.get("id"), str) and wanted in (None, entry["id"]):
            meta = entry.get("meta")  # llama.cpp's
            context = entry.get("max_model_len") or (isinstance(meta, dict) and meta.get("n_ctx"))
            context = context if isinstance(context, int) and context > 0 else None
            return entry["id"], context, str(entry.get("owned_by"))
    if wanted is None:
        raise RequestFailed("/v1/models names no model, so give one with --model")
    return wanted, None, ""


async def _find_request_form(target: Target, prompt_format: str) -> Target:
    style, forms = target.style, []
    if not style.chat and style.tokenizer is None and prompt_format != "text":
        ranges = (range(ceiling // 8, ceiling) for ceiling in _ID_CEILINGS)
        forms += [replace(target, style=replace(style, ids=ids)) for ids in ranges]
    if prompt_format != "ids":
        forms.append(target)
    if style.chat:
        forms.append(replace(target, length_field="max_completion_tokens"))
    for form in forms[:-1]:
        if await _accepts(form):
            return form
    await _try(forms[-1])
    return forms[-1]


async def _add_extras(target: Target, extras: tuple[str, ...]) -> Target:
    if await _accepts(everything := replace(target, extras=extras)):
        return everything
    for extra in extras:
        if await _accepts(more := replace(target, extras=(*target.extras, extra))):
            target = more
    return target


async def _measure_tokens_per_word(target: Target) -> Target:
    """The difference of two prompts leaves out what a template adds to each."""
    short, long = await _try(target, 2), await _try(target, 12)
    tokens_per_word = max(1.0, (long.input_tokens - short.input_tokens) / 10)
    return replace(target, style=replace(target.style, tokens_per_word=tokens_per_word))


async def _accepts(target: Target) -> bool:
    try:
        await _try(target)
    except RequestFailed as error:
        # These say nothing of the request's form, and must not make us choose a poorer one.
        if error.silent or error.status in (401, 403, 404, 429, 502, 503, 504):
            raise
        return False
    return True


async def _try(target: Target, tokens: int = 4) -> Record:
    prompt = PromptHistory(target.style, secrets.token_hex(8)).add_prompt(
        Turn((PromptSegment("probe", tokens),), 2)
    )
    if target.style.ids is not None:
        prompt["prompt"][-1] = target.style.ids[-1]
    answer, record = AnswerReader(), Record(asked_input_tokens=tokens, asked_output_tokens=2)
    body = target.body(prompt, 2, 0.0, dataset_values(0, "probe", sampled=True))
    await target.client.stream(target.path, body, answer, time.monotonic)
    answer.fill(record)
    return record


async def _find_workers(client: Client) -> tuple[dict[str, Any], ...]:
    """The server's workers, which only kvrelay reports."""
    with contextlib.suppress(RequestFailed):
        workers = _objects(await client.get("/cluster"), "workers")
        return tuple(
            {fact: worker.get(fact) for fact in WORKER_FACTS}
            for worker in workers
            if worker.get("state") == "ready"
        )
    return ()


def _objects(body: Any, key: str) -> list[dict[str, Any]]:
    items = body.get(key) if isinstance(body, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
