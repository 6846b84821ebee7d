"""Requests and connections that would harm other clients if nothing bounded them."""

import asyncio
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

_BODY_BYTES = 8_000_000
_AMBIGUOUS = "start: e\ne: e e | /[a-z ]/"
_ENDING = re.compile(rb'"error":\{.*"code":(?:"(\w+)"|null)\}\}', re.DOTALL)


@dataclass(frozen=True)
class Abuse:
    what: str
    clients: int  # at the usual size
    data: Callable[[int], bytes]  # what the client with this number sends
    reads: bool = True
    warm_up: bool = False  # the prompt is cached first
    kills_decoder: bool = False
    policy: Literal["fcfs", "priority"] = "fcfs"


def _head(length: int) -> bytes:
    head = "POST /v1/completions HTTP/1.1\r\nhost: a\r\nconnection: close\r\n"
    return f"{head}content-length: {length}\r\n\r\n".encode()


def _post(**fields: object) -> bytes:
    body = json.dumps({"prompt": "Hello", **fields}, separators=(",", ":")).encode()
    return _head(len(body)) + body


def _long(max_tokens: int, **fields: object) -> bytes:
    return _post(max_tokens=max_tokens, ignore_eos=True, **fields)


def token_ids(length: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(300, 400), k=length)


def _enum(number: int) -> dict[str, object]:
    return {"enum": [f"v{number}-{value}" for value in range(14_000)]}


def abuses(long_prompt: list[int]) -> dict[str, Abuse]:
    stalled = _head(_BODY_BYTES) + b" " * (_BODY_BYTES - 100_000)
    scrape = b"GET /metrics HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n"
    huge = _post(prompt=token_ids(_BODY_BYTES // 4))
    return {
        "grammar": Abuse(
            "an ambiguous grammar, n 128",
            1,
            lambda _: _post(guided_grammar=_AMBIGUOUS, n=128, max_tokens=200),
        ),
        "schema": Abuse(
            "400 prompts, one enum of 14,000",
            1,
            lambda number: _post(prompt=["Hello"] * 400, guided_json=_enum(number)),
        ),
        "priority": Abuse(
            "every slot at priority 100",
            4,
            lambda _: _long(4000, n=128, priority=100, stream=True),
            policy="priority",
        ),
        "slots": Abuse(
            "16 prompts, n 128, long answers",
            1,
            lambda _: _long(4000, prompt=["Hello"] * 16, n=128, stream=True),
        ),
        "failover": Abuse(
            "n 128 on 3,900 tokens, decoder killed",
            1,
            lambda number: _long(300, prompt=token_ids(3900, number), n=128),
            kills_decoder=True,
        ),
        "forks": Abuse(
            f"n 128 on {len(long_prompt):,} cached tokens",
            1,
            lambda _: _long(8, prompt=long_prompt, n=128),
            warm_up=True,
        ),
        "unread": Abuse(
            "a stream of 1,024 prompts, never read",
            4,
            lambda _: _long(24, prompt=["Hello"] * 1024, logprobs=5, stream=True),
            reads=False,
        ),
        "logprobs": Abuse(
            "n 128 with 20 logprobs, not streamed", 1, lambda _: _long(200, n=128, logprobs=20)
        ),
        "stalled": Abuse("a body that stops at 7.9 of 8 MB", 100, lambda _: stalled),
        "bodies": Abuse("a whole body of 8 MB of token ids", 10, lambda _: huge),
        "scrapes": Abuse("a request for /metrics", 100, lambda _: scrape),
        "silent": Abuse("a silent connection", 2000, lambda _: b""),
    }


async def commit(port: int, data: bytes, read_after_s: float) -> str:
    """Be one client, and say how it ended."""
    status, tail, writer = b"", b"", None
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for start in range(0, len(data), 1 << 18):
            writer.write(data[start : start + (1 << 18)])
            await writer.drain()
        await asyncio.sleep(read_after_s)
        while part := await reader.read(1 << 18):
            status, tail = status or part[9:12], (tail + part)[-2000:]
    except ConnectionError:
        pass
    finally:
        if writer is not None:
            writer.transport.abort()
    if error := _ENDING.search(tail):
        return f"{status.decode()} {(error[1] or b'error').decode()}"
    return "200" if re.search(rb'\[DONE\]|"usage"|vllm:', tail) else "dropped"
