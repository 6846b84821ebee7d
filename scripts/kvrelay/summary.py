"""What a cluster prints when it is ready."""

import json
import shlex
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from kvrelay.common.config import ApiConfig


def print_summary(cluster: dict[str, Any], api: ApiConfig, url: str, join_address: str) -> None:
    workers = [worker for worker in cluster["workers"] if worker["state"] != "lost"]
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    table = Table("worker", "role", "pid", "device", "kernels", "KV pool", box=None)
    for worker in sorted(workers, key=lambda w: (w["role"] != "prefill", w["pid"])):
        device, blocks = worker["device"], worker["blocks_total"]
        if device == "cpu":
            device += f" x{worker['threads']}"
        pool = (
            f"{blocks * worker['block_size']:,} tokens, "
            f"{blocks * worker['block_bytes'] / 2**20:,.0f} MiB"
        )
        table.add_row(
            worker["id"], worker["role"], str(worker["pid"]), device, worker["kernels"], pool
        )
    transports = sorted({link["transport"] for link in cluster["links"]})
    console.print(f"\nServing {api.served_model_names[0]} at {url}\n", style="bold")
    console.print(table)
    console.print(f"\nKV transport: {', '.join(transports) or 'none, as no KV moves'}")
    console.print(f"Context: {cluster['max_model_len']:,} tokens")
    console.print(f"More workers join with: --join {shlex.quote(join_address)}")
    for notice in dict.fromkeys(n for worker in workers for n in worker["notices"]):
        console.print(f"Note: {notice}", style="yellow")
    if api.api_key is not None:
        console.print("The example reads the API key from $KVRELAY_API_KEY.")
    console.print(f"\n{_curl(api, url, cluster['max_model_len'])}\n")


def _curl(api: ApiConfig, url: str, context: int) -> str:
    body: dict[str, Any] = {"model": api.served_model_names[0]}
    if context >= 256 and _has_chat_template(api):
        route = "chat/completions"
        body["messages"] = [{"role": "user", "content": "Why is the sky blue?"}]
    else:
        route = "completions"
        body["prompt"] = "A"
    body["max_tokens"] = min(64, context // 2)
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
