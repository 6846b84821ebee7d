"""The flags that `kvrelay bench` and `kvrelay compare` share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct
from typer import Option
from typer.models import OptionInfo

DateOrder = Literal["day-first", "month-first"]
TimeUnit = Literal["ms", "s", "days"]
Route = Literal["completions", "chat"]


class Workload(StrEnum):
    SOLO = "solo"
    PREFILL = "prefill"
    BATCH = "batch"
    INTERFERENCE = "interference"
    NANO_VLLM = "nano-vllm"


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def _flag(panel: str, text: str, *names: str, least: int | None = None) -> OptionInfo:
    info: OptionInfo = Option(*names, help=text, rich_help_panel=panel, min=least)
    return info


class LoadOptions(Struct, frozen=True, kw_only=True):
    """None stands for a flag that was not given, so that one which does not apply is refused."""

    workload: Annotated[list[Workload] | None, _flag("Load", "A named load.")] = None
    input_len: Annotated[
        str | None, _flag("Load", "Prompt tokens, such as 512 or 100-1024. Default: 256.")
    ] = None
    output_len: Annotated[str | None, _flag("Load", "Answer tokens, likewise. Default: 64.")] = None
    num_prompts: Annotated[
        int | None, _flag("Load", "Conversations. Default: 32, or a whole trace.", least=1)
    ] = None
    request_rate: Annotated[
        float | None, _flag("Load", "Poisson arrivals a second. Default: all at once.")
    ] = None
    max_concurrency: Annotated[
        int | None, _flag("Load", "Conversations in progress at once.", least=1)
    ] = None
    prefix_len: Annotated[
        int | None, _flag("Load", "Tokens of a shared prefix before each prompt.", least=1)
    ] = None
    num_prefixes: Annotated[
        int | None, _flag("Load", "Different shared prefixes. Default: 1.", least=1)
    ] = None
    turns: Annotated[
        int | None, _flag("Load", "Requests in a conversation. Default: 1.", least=1)
    ] = None
    think_time: Annotated[
        float | None, _flag("Load", "Seconds between an answer and the next turn.", least=0)
    ] = None
    temperature: Annotated[float | None, _flag("Load", "Default: 0.", least=0)] = None
    seed: Annotated[int | None, _flag("Load", "Of lengths and arrivals. Default: 0.")] = None

    trace: Annotated[
        Path | None, _flag("Trace", "Replay a trace in Azure's or Mooncake's format.")
    ] = None
    time_scale: Annotated[
        float | None, _flag("Trace", "Multiplies its times: 2 halves the rate.", least=0)
    ] = None
    input_scale: Annotated[float | None, _flag("Trace", "Multiplies its prompt lengths.")] = None
    output_scale: Annotated[float | None, _flag("Trace", "Multiplies its answer lengths.")] = None
    date_order: Annotated[DateOrder | None, _flag("Trace", "For dates such as 01/02/2024.")] = None
    time_unit: Annotated[TimeUnit | None, _flag("Trace", "For times that are numbers.")] = None


class RunOptions(Struct, frozen=True, kw_only=True):
    endpoint: Annotated[Route, _flag("Requests", "The route to call.")] = "completions"
    prompt_format: Annotated[
        Literal["auto", "ids", "text"],
        _flag("Requests", "auto: token ids, whose lengths are exact, if the server takes them."),
    ] = "auto"
    tokenizer: Annotated[
        str | None, _flag("Requests", "A hub name or a folder: sends text, cut to exact lengths.")
    ] = None
    timeout: Annotated[
        float, _flag("Requests", "Seconds of silence after which a request has failed.")
    ] = 600.0

    ttft_limit_ms: Annotated[float, _flag("Limits", "On the time to the first token.")] = 2000.0
    tpot_limit_ms: Annotated[float, _flag("Limits", "On a request's mean gap.")] = 100.0
    gap_limit_ms: Annotated[float | None, _flag("Limits", "On a request's longest gap.")] = None
    sweep: Annotated[
        bool, _flag("Limits", "Find the highest rate at which 90% meet the limits.", "--sweep")
    ] = False
    sweep_steps: Annotated[
        int | None, _flag("Limits", "The most rates to try. Default: 8.", least=1)
    ] = None

    output: Annotated[Path | None, _flag("Results", "Write them to this JSON file.")] = None
    plot: Annotated[Path | None, _flag("Results", "Draw them in this PNG, SVG or PDF.")] = None
