"""`kvrelay bench`, and `kvrelay report`, which shows a saved result again."""

import contextlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kvrelay.bench.flags import LoadOptions, RunOptions
from kvrelay.common.errors import ConfigError
from kvrelay.settings.options import API_KEY_VARIABLE, DEFAULT_URL

_ROUNDS, _ROUNDS_AGAINST = 1, 3


def bench(
    *,
    url: Annotated[str, Option(help="An OpenAI-compatible server.")] = DEFAULT_URL,
    model: Annotated[str | None, Option(help="Default: the first in /v1/models.")] = None,
    api_key: Annotated[
        str | None, Option(help="Sent to --url alone, and never saved.", envvar=API_KEY_VARIABLE)
    ] = None,
    against: Annotated[
        str | None, Option(help="A second server: runs alternate, and ratios are printed.")
    ] = None,
    against_model: Annotated[str | None, Option(help="As --model, for --against.")] = None,
    against_api_key: Annotated[str | None, Option(help="As --api-key, for --against.")] = None,
    repeat: Annotated[
        int | None,
        Option(
            min=1,
            help=f"Rounds of every load. Default: {_ROUNDS}, or {_ROUNDS_AGAINST} with --against.",
        ),
    ] = None,
    save_profile: Annotated[
        Path | None,
        Option(
            help="After the load, save the speed of --url's workers for `compare --simulate`.",
            rich_help_panel="Results",
        ),
    ] = None,
    load: LoadOptions,
    options: RunOptions,
) -> None:
    """Measure a server's time to first token, gaps between tokens, throughput and goodput."""
    from kvrelay.bench.client.requests import Address
    from kvrelay.bench.client.target import cache_alike
    from kvrelay.bench.output import check_paths
    from kvrelay.bench.results import Series
    from kvrelay.bench.session import Session
    from kvrelay.simulate import capture

    addresses = [Address.parse("--url", url, model, api_key)]
    if against is not None:
        addresses.append(Address.parse("--against", against, against_model, against_api_key))
    elif against_model is not None or against_api_key is not None:
        raise ConfigError("--against-model and --against-api-key need --against")
    if options.sweep and repeat is not None:
        raise ConfigError("--repeat does not apply to --sweep")
    rounds = repeat or (_ROUNDS if against is None or options.sweep else _ROUNDS_AGAINST)
    labels = [address.url for address in addresses]
    if len(set(labels)) < len(labels):
        labels[1] += " (again)"
    series = Series(purpose="bench", swept=options.sweep)
    session = Session(load, options, series, one_run=against is None and rounds == 1)
    check_paths(options.output, options.plot, load.trace, load.dataset, profile=save_profile)

    async def script() -> None:
        async with contextlib.AsyncExitStack() as stack:
            targets = [await stack.enter_async_context(session.connect(a)) for a in addresses]
            if save_profile is not None:
                await capture.check_server(targets[0].client)
            sides = list(zip(labels, cache_alike(targets), strict=True))
            for _ in range(rounds):
                for each_load in session.loads:
                    for label, target in sides:
                        await session.measure(target, each_load, label)
                        if series.runs[-1].stopped:
                            series.stopped = f"{label} failed"
                            return
                sides.reverse()  # so that a drift in the machine's speed favours neither
            if save_profile is not None:
                runs = series.by_label()[labels[0]]
                session.notices.line(await capture.save(targets[0].client, runs, save_profile))

    raise Exit(session.play(script))


def report(
    file: Annotated[Path, Argument(help="Written by `bench --output` or `compare --output`.")],
    *,
    plot: Annotated[Path | None, Option(help="Draw it in this PNG, SVG or PDF.")] = None,
) -> None:
    """Print or plot a saved benchmark result."""
    from kvrelay.bench.output import check_paths
    from kvrelay.bench.report.tables import print_result
    from kvrelay.bench.report.terminal import Terminal
    from kvrelay.bench.results import load_result

    check_paths(None, plot, file)
    result = load_result(file)
    print_result(result, Terminal())
    if plot is not None:
        from kvrelay.bench.report.plots import draw

        draw(result, plot)
