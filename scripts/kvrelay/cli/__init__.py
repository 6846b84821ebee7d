"""The `kvrelay` command."""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any, get_type_hints

import msgspec
import typer

from kvrelay.cli import bench, chat, compare, doctor, serve, status
from kvrelay.cli.arguments import ServerCommand
from kvrelay.common.errors import ConfigError
from kvrelay.process.lifecycle import print_error

_SERVER_COMMANDS = (serve.serve, serve.proxy, serve.worker)
_SERVER_EPILOG = (
    "--config FILE reads flags from a YAML file, and the command line wins over it. vLLM's "
    "spellings work too, such as --model, -tp 2, --max_model_len 32k and --hf-overrides.KEY VALUE."
)
_COMMANDS = (
    chat.chat,
    status.status,
    bench.bench,
    compare.compare,
    bench.report,
    doctor.doctor,
)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Offer each field of a Struct parameter as a flag, so that commands can share a group."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type[msgspec.Struct]] = {}
    for parameter in inspect.signature(command).parameters.values():
        group = parameter.annotation
        if not (isinstance(group, type) and issubclass(group, msgspec.Struct)):
            parameters.append(parameter)
            continue
        groups[parameter.name] = group
        hints = get_type_hints(group, include_extras=True)
        parameters += [
            parameter.replace(name=field.name, annotation=hints[field.name], default=field.default)
            for field in msgspec.structs.fields(group)
        ]

    @functools.wraps(command)
    def flat(**flags: Any) -> None:
        grouped = {
            name: group(**{field: flags.pop(field) for field in group.__struct_fields__})
            for name, group in groups.items()
        }
        command(**flags, **grouped)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvrelay {version('kvrelay')}")
        raise typer.Exit


def _own_flags(
    _: Annotated[
        bool, typer.Option("--version", "-v", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """The flags that come before a command."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="An LLM server with prefill and decode on separate workers.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    app.callback()(_own_flags)
    for server in _SERVER_COMMANDS:
        app.command(cls=ServerCommand, epilog=_SERVER_EPILOG)(with_flag_groups(server))
    for command in _COMMANDS:
        app.command()(with_flag_groups(command))
    return app


def main() -> None:
    try:
        build_app()(prog_name="kvrelay")
    except ConfigError as error:
        print_error(str(error))
        sys.exit(1)
