"""The flags of `kvrelay compare --simulate`, and those of a real comparison that it refuses."""

from typing import Annotated

from msgspec import Struct
from typer import Option

from kvrelay.bench.flags import flag_name
from kvrelay.bench.shapes import given_fields
from kvrelay.common.errors import ConfigError
from kvrelay.simulate.gpus import GPUS

DEFAULT_HARDWARE = "h100"
DEFAULT_NUM_GPUS = 8
MOST_GPUS = 512

_NOT_SIMULATED = (
    *("device", "kernels", "enforce_eager", "deterministic", "compile", "speculative_config"),
    *("kv_transport", "link_host", "step_timeout"),
    *("endpoint", "prompt_format", "tokenizer", "timeout", "temperature", "dataset"),
)
_FIXED_BY_PROFILE = (
    *("dtype", "quantization", "kv_cache_dtype", "gpu_memory_utilization", "max_links"),
)


class SimulationOptions(Struct, frozen=True, kw_only=True):
    simulate: Annotated[
        bool,
        Option(
            "--simulate",
            help="Estimate in virtual time, from the model's config. No server is started.",
            rich_help_panel="Simulation",
        ),
    ] = False
    hardware: Annotated[
        str | None,
        Option(
            help=f"{', '.join(GPUS)}, or a file from `bench --save-profile`. "
            f"Default: {DEFAULT_HARDWARE}.",
            rich_help_panel="Simulation",
        ),
    ] = None
    num_gpus: Annotated[
        int | None,
        Option(
            min=1,
            max=MOST_GPUS,
            help=f"GPUs for each shape. Default: {DEFAULT_NUM_GPUS}, or what each --shape takes.",
            rich_help_panel="Simulation",
        ),
    ] = None


def refuse_unsimulated(groups: list[Struct], *, profiled: bool, **others: bool) -> None:
    """`others` says, for flags in no group that mean nothing here, whether each was given."""
    given = [name for group in groups for name in given_fields(group)]
    for name in [*given, *(name for name in others if others[name])]:
        if name in _NOT_SIMULATED or name in others:
            hint = {"gpus": ": use --num-gpus", "repeat": ", whose rounds would all be equal"}
            raise ConfigError(f"{flag_name(name)} does not apply to --simulate{hint.get(name, '')}")
        if profiled and name in _FIXED_BY_PROFILE:
            raise ConfigError(
                f"{flag_name(name)} is fixed by the profile: give it to the server that you profile"
            )
