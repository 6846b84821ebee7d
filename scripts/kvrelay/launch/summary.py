"""What a cluster prints when it is ready."""

import json
import logging
import shlex
import socket
from collections import Counter
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from kvrelay.common.config import ApiConfig
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.protocol.retention import Retention
from kvrelay.common.runner.pool_split import describe_bounded
from kvrelay.process.logs import logs_json

log = logging.getLogger(__name__)


def print_summary(
    cluster: dict[str, Any],
    api: ApiConfig,
    url: str,
    join_address: str | None,
) -> None:
    """`join_address` is None if the cluster's secret was generated, so that nobody can join."""
    workers = [worker for worker in cluster["workers"] if worker["state"] != "lost"]
    notices = dict.fromkeys(notice for worker in workers for notice in worker["notices"])
    if logs_json():
        fields = {"model": api.served_model_names[0], "url": url, "join_address": join_address}
        shown: tuple[str, ...] = (
            "id",
            "role",
            "host",
            "pid",
            "device",
            "kernels",
            "arithmetic",
            "blocks_total",
        )
        shown += ("bounded_blocks_total", "speculative_method", "drafter", "max_drafts")
        listed = [{name: worker[name] for name in shown} for worker in workers]
        more = {"max_model_len": cluster["max_model_len"], "workers": listed}
        more["formats"] = cluster.get("formats")
        log.info("serving", extra={"fields": fields | more})
        for notice in notices:
            log.warning("%s", notice)
        return
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, width=200)
    transports = sorted({link["transport"] for link in cluster["links"]})
    console.print(f"\nServing {api.served_model_names[0]} at {url}\n", style="bold")
    console.print(_table(workers, api.model.spec.pools.retention))
    console.print(f"\nKV transport: {', '.join(transports) or 'none, as no KV moves'}")
    console.print(f"Context: {cluster['max_model_len']:,} tokens")
    if weights := _weights(api.model.spec, workers[0]):
        console.print(f"Weights: {weights}")
    matmuls = "int8 matmuls, and otherwise " if workers[0]["quantization"] == "w8a8" else ""
    console.print(f"Arithmetic: {matmuls}{workers[0]['arithmetic']}")
    console.print(f"KV cache: {workers[0]['kv_dtype']}")
    if speculation := _speculation(workers):
        console.print(f"Speculation: {speculation}")
    if formats := cluster.get("formats"):
        console.print(
            f"Formats: tool calls {formats['tool_calls']}, reasoning {formats['reasoning']}"
        )
    if join_address is None:
        console.print("To let more workers join by address, start with KVRELAY_CLUSTER_SECRET set.")
    else:
        console.print(f"More workers join with: --join {shlex.quote(join_address)}")
    for notice in notices:
        console.print(f"Note: {notice}", style="yellow")
    if api.api_key is not None:
        console.print("The example reads the API key from $KVRELAY_API_KEY.")
    console.print(f"\n{_curl(api, url, cluster['max_model_len'])}\n")


def _table(workers: list[dict[str, Any]], retention: Retention | None) -> Table:
    rows = []
    for worker in sorted(workers, key=lambda w: (w["role"] != "prefill", w["host"], w["pid"])):
        ranks, blocks = [worker, *worker["followers"]], worker["blocks_total"]
        device = f"cpu x{worker['threads']}" + ", shared" * (
            worker["lends_cores"] and len(workers) > 1
        )
        if worker["device"] != "cpu":
            device = "cuda:" + ",".join(rank["device"].removeprefix("cuda:") for rank in ranks)
        rows.append(
            {
                "worker": worker["id"],
                "role": worker["role"],
                "host": worker["host"],
                "pid": str(worker["pid"]),
                "ranks": str(len(ranks)),
                "device": device,
                "kernels": worker["kernels"],
                "KV pool": f"{blocks * worker['block_size']:,} tokens, "
                f"{blocks * worker['block_bytes'] / 2**20:,.0f} MiB",
            }
        )
        if retention:
            blocks = worker["bounded_blocks_total"]
            held = describe_bounded(retention, blocks, worker["block_size"])
            mib = blocks * worker["bounded_block_bytes"] / 2**20
            rows[-1]["bounded pool"] = f"{held}, {mib:,.0f} MiB"
    usual = {"host": socket.gethostname(), "ranks": "1"}
    shown = [name for name in rows[0] if any(row[name] != usual.get(name) for row in rows)]
    table = Table(*shown, box=None)
    for row in rows:
        table.add_row(*(row[name] for name in shown))
    return table


def _weights(spec: ModelSpec, worker: dict[str, Any]) -> str | None:
    if label := spec.weight_format.label:
        return f"{label.lower()}, from the checkpoint"
    return None if worker["quantization"] == "none" else str(worker["quantization"])


def _speculation(workers: list[dict[str, Any]]) -> str:
    """Workers that joined by themselves need not agree."""
    ways = Counter(
        f"up to {one['max_drafts']} draft tokens from {one['drafter'] or 'n-grams'}"
        for one in workers
        if one["speculative_method"]
    )
    return "; ".join(
        way if count == len(workers) else f"{way}, on {count} of {len(workers)} workers"
        for way, count in ways.items()
    )


def _curl(api: ApiConfig, url: str, context: int) -> str:
    body: dict[str, Any] = {"model": api.served_model_names[0]}
    if context >= 256 and _has_chat_template(api):
        route = "chat/completions"
        body["messages"] = [{"role": "user", "content": "Why is the sky blue?"}]
    else:
        route = "completions"
        body["prompt"] = "A"
    body["max_tokens"] = min(64, context // 2)
    body["temperature"] = 0  # at 1, a small model often rambles, which looks like a fault
    key = "" if api.api_key is None else ' -H "Authorization: Bearer $KVRELAY_API_KEY"'
    return (
        f"curl {shlex.quote(f'{url}/v1/{route}')}{key} -H 'Content-Type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}"
    )


def _has_chat_template(api: ApiConfig) -> bool:
    folder = Path(api.model.tokenizer_dir)
    config = folder / "tokenizer_config.json"
    return bool(
        api.chat_template
        or (folder / "chat_template.jinja").exists()
        or (config.exists() and json.loads(config.read_bytes()).get("chat_template"))
    )
