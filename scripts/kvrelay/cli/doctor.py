"""`kvrelay doctor`: whether this host can serve well, and what to fix if not."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

from typer import Exit, Option

from kvrelay.common.errors import ConfigError
from kvrelay.doctor.finding import Finding


def doctor(
    gpus: Annotated[
        str | None, Option(help="The two GPUs to link, such as 2,3. Default: the first two.")
    ] = None,
    timeout: Annotated[float, Option(help="Seconds that measuring a link may take.")] = 90.0,
) -> None:
    """Check the libraries, the compiler and the devices, and measure a KV link."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    if not (math.isfinite(timeout) and timeout > 0):
        raise ConfigError(f"--timeout must be a number of seconds above 0, not {timeout:g}")
    console = Console(markup=False, highlight=False, emoji=False)
    levels: Counter[str] = Counter()
    for finding in examine(gpus, timeout):
        levels[finding.level] += 1
        colour = {"ok": "green", "warning": "yellow", "fault": "bold red"}[finding.level]
        row = Table.grid(Column(width=9), Column(width=17, style="bold"), Column(overflow="fold"))
        row.add_row(Text(finding.level, colour), finding.subject, finding.detail)
        advice, _, command = finding.fix.partition("\n")
        if advice:
            row.add_row("", "", Text(advice, "italic"))
        console.print(row)
        if command:
            console.print(command, soft_wrap=True)  # on one line, so that it can be pasted
    console.print(f"\nFaults: {levels['fault']}. Warnings: {levels['warning']}.")
    if levels["fault"]:
        raise Exit(1)


def examine(gpus: str | None, timeout_s: float) -> Iterator[Finding]:
    """One finding at a time, so that a check which hangs shows where."""
    from kvrelay.doctor import host

    yield host.check_python()
    yield from host.check_libraries()
    yield host.check_open_files()
    try:
        from kvrelay.doctor import gpus as cuda
    except Exception as error:  # a broken torch raises all sorts
        fix = "Install torch again. The other checks need it."
        yield Finding("fault", "torch", f"it cannot be imported: {error}", fix)
        return
    from kvrelay.doctor.link import check_link
    from kvrelay.settings.driver import DriverError
    from kvrelay.settings.placement import count_gpus, place_workers

    try:
        count = count_gpus()
    except DriverError as error:
        yield Finding("fault", "Driver", error.problem, error.cure)
        return
    sender, receiver = (place.device for place in place_workers(2, "auto", gpus))
    uses_nccl = sender != receiver
    yield host.check_processor(on_gpu=count > 0)
    yield host.check_core(on_gpu=count > 0)
    yield host.check_shared_memory(uses_nccl)
    devices = list(cuda.check_devices(count))
    yield from devices
    if any(finding.level == "fault" for finding in devices):
        return
    if count:
        yield cuda.check_triton()
        yield cuda.check_nccl(needed=count > 1)
    if count > 1:
        yield cuda.check_peer_access(count)
    yield from check_link(sender, receiver, timeout_s)
    if count:
        indices = sorted({int(device.removeprefix("cuda:")) for device in (sender, receiver)})
        yield from cuda.check_free_memory(indices)
