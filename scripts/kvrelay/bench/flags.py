"""The flags that `kvrelay bench` and `kvrelay compare` share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct
from typer import Option
from typer.models import OptionInfo

DateOrder = Literal["day-first", "month-first"]
TimeUnit = Literal["ms", "s", "days"]
ApiRoute = Literal["completions", "chat"]

DEFAULT_INPUT_LEN = "256"
DEFAULT_OUTPUT_LEN = "64"
DEFAULT_NUM_PROMPTS = 32
DEFAULT_DATASET_OUTPUT_LEN = 256
DEFAULT_MOST_DATASET_PROMPTS = 1000
RECORDED = "recorded"  # as --output-len: as long as the answers in a dataset
DEFAULT_NUM_PREFIXES = 1
DEFAULT_TURNS = 1
DEFAULT_TEMPERATURE = 0.0
DEFAULT_SEED = 0
DEFAULT_SWEEP_STEPS = 8
TARGET_PERCENT = 90  # of the requests, which must meet the limits for a rate to pass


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
        str | None,
        _flag("Load", f"Prompt tokens, such as 512 or 100-1024. Default: {DEFAULT_INPUT_LEN}."),
    ] = None
    output_len: Annotated[
        str | None,
        _flag("Load", f"Output tokens, as a number or a range. Default: {DEFAULT_OUTPUT_LEN}."),
    ] = None
    num_prompts: Annotated[
        int | None,
        _flag("Load", f"Conversations. Default: {DEFAULT_NUM_PROMPTS}, or a whole trace.", least=1),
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
        int | None,
        _flag("Load", f"Different shared prefixes. Default: {DEFAULT_NUM_PREFIXES}.", least=1),
    ] = None
    turns: Annotated[
        int | None, _flag("Load", f"Requests in a conversation. Default: {DEFAULT_TURNS}.", least=1)
    ] = None
    think_time: Annotated[
        float | None, _flag("Load", "Seconds between an answer and the next turn.", least=0)
    ] = None
    temperature: Annotated[
        float | None,
        _flag("Load", f"The sampling temperature. Default: {DEFAULT_TEMPERATURE:g}.", least=0),
    ] = None
    seed: Annotated[
        int | None,
        _flag(
            "Load", f"Seeds lengths, arrivals and a dataset's sampling. Default: {DEFAULT_SEED}."
        ),
    ] = None

    dataset: Annotated[
        Path | None,
        _flag(
            "Dataset",
            "Send real prompts: JSON Lines of prompts or conversations, or ShareGPT's form. "
            f"By default the first {DEFAULT_MOST_DATASET_PROMPTS:,}, with answers that end at EOS "
            f"or after {DEFAULT_DATASET_OUTPUT_LEN} tokens.",
        ),
    ] = None
    shuffle: Annotated[
        bool, _flag("Dataset", "Draw its prompts at random, by --seed.", "--shuffle")
    ] = False
    ignore_eos: Annotated[
        bool, _flag("Dataset", "Force each answer to its output limit.", "--ignore-eos")
    ] = False

    trace: Annotated[
        Path | None, _flag("Trace", "Replay a trace in Azure's or Mooncake's format.")
    ] = None
    time_scale: Annotated[
        float | None, _flag("Trace", "Multiplies the trace's times: 2 halves the rate.", least=0)
    ] = None
    input_scale: Annotated[
        float | None, _flag("Trace", "Multiplies the trace's prompt lengths.")
    ] = None
    output_scale: Annotated[
        float | None, _flag("Trace", "Multiplies the trace's answer lengths.")
    ] = None
    date_order: Annotated[
        DateOrder | None, _flag("Trace", "How to read dates such as 01/02/2024.")
    ] = None
    time_unit: Annotated[
        TimeUnit | None, _flag("Trace", "The unit of times that are plain numbers.")
    ] = None


class RunOptions(Struct, frozen=True, kw_only=True):
    endpoint: Annotated[
        ApiRoute, _flag("Requests", "The route for prompts. A dataset's conversations go to chat.")
    ] = "completions"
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

    ttft_limit_ms: Annotated[
        float, _flag("Limits", "The limit on the time to the first token.")
    ] = 2000.0
    tpot_limit_ms: Annotated[
        float, _flag("Limits", "The limit on a request's mean time per output token.")
    ] = 100.0
    gap_limit_ms: Annotated[
        float | None, _flag("Limits", "The limit on a request's longest gap between tokens.")
    ] = None
    sweep: Annotated[
        bool,
        _flag(
            "Limits",
            f"Find the highest rate at which {TARGET_PERCENT}% meet the limits.",
            "--sweep",
        ),
    ] = False
    sweep_steps: Annotated[
        int | None,
        _flag("Limits", f"The most rates to try. Default: {DEFAULT_SWEEP_STEPS}.", least=1),
    ] = None

    output: Annotated[Path | None, _flag("Results", "Write the results to this JSON file.")] = None
    plot: Annotated[Path | None, _flag("Results", "Plot the results in this PNG, SVG or PDF.")] = (
        None
    )
