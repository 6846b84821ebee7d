"""One invocation: runs loads with progress, stops on a signal, then saves and reports."""

import asyncio
import contextlib
import itertools
import resource
import secrets
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import uvloop
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvrelay.bench import sweep
from kvrelay.bench.caveats import find_warnings
from kvrelay.bench.client.draft_counters import drafting_between, read_counters
from kvrelay.bench.client.driver import Driver
from kvrelay.bench.client.requests import Address, Client
from kvrelay.bench.client.target import Target, find_target
from kvrelay.bench.figures import make_run, stats, timestamp
from kvrelay.bench.flags import DEFAULT_SWEEP_STEPS, LoadOptions, RunOptions
from kvrelay.bench.hardware import describe_host
from kvrelay.bench.loads.load import Load
from kvrelay.bench.loads.prompts import load_tokenizer
from kvrelay.bench.loads.workloads import build_loads
from kvrelay.bench.output import ResultFile, check_paths
from kvrelay.bench.ranking import conclude
from kvrelay.bench.report.tables import print_result
from kvrelay.bench.report.terminal import Terminal
from kvrelay.bench.results import Limits, Record, Result, Run, Series
from kvrelay.common.errors import ConfigError

INTERRUPTED = "it was interrupted"


class Session:
    """A benchmark command. The constructor checks the flags before any server is contacted."""

    def __init__(
        self, load: LoadOptions, options: RunOptions, series: Series, *, one_run: bool = False
    ) -> None:
        needs_text = "--tokenizer" if options.tokenizer else "--endpoint chat"
        if options.prompt_format == "ids" and (options.tokenizer or options.endpoint == "chat"):
            raise ConfigError(f"{needs_text} sends text, which --prompt-format ids contradicts")
        self._tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
        self.loads = build_loads(load, options, self._tokenizer)
        check_paths(options.output, options.plot, load.trace, load.dataset)
        self.series = series
        self.notices = Terminal(stderr=True)
        self._one_run = one_run and len(self.loads) == 1 and not options.sweep
        self._options = options
        self.limits = Limits(options.ttft_limit_ms, options.tpot_limit_ms, options.gap_limit_ms)
        self._file = ResultFile(options.output) if options.output else None
        self._hardware = describe_host()
        flags = msgspec.structs.asdict(load) | msgspec.structs.asdict(options)
        self._settings: dict[str, Any] = msgspec.to_builtins(flags, enc_hook=str)

    def play(self, script: Callable[[], Awaitable[None]]) -> int:
        """Run the script, report whatever it measured, and give the exit status."""
        _allow_many_sockets()
        if (dataset := self.loads[0].dataset) and dataset.notes:
            self.notices.line(f"{dataset.path}: {' '.join(dataset.notes)}")
        try:
            uvloop.run(self._until_signalled(script))
        except Exception as error:
            self.series.stopped = str(error)
            raise
        finally:
            if self.series.runs:
                self._finish()
        if self.series.stopped == INTERRUPTED:
            return 130
        flawed = any(run.failed or run.stopped for run in self.series.runs)
        return int(flawed or bool(self.series.not_run))

    @contextlib.asynccontextmanager
    async def connect(
        self, address: Address, serve_arguments: Sequence[str] = ()
    ) -> AsyncIterator[Target]:
        async with contextlib.aclosing(Client(address, self._options.timeout)) as client:
            target = await find_target(
                client, self._options, self._tokenizer, self.loads[0].dataset
            )
            for load in self.loads:
                target.check_fits(load)
            yield replace(target, serve_arguments=tuple(serve_arguments))

    async def measure(self, target: Target, load: Load, label: str, salt: str = "") -> None:
        """One run, or with --sweep as many as the search takes. No salt: a cold cache."""
        salt = salt or secrets.token_hex(8)
        salts = (f"{salt} {step}" for step in itertools.count())
        await self.search(load, lambda at_rate: self._run(target, at_rate, label, next(salts)))

    async def search(self, load: Load, run: Callable[[Load], Awaitable[Run]]) -> None:
        """Run the load once, or with --sweep at as many rates as the search takes."""
        runs = [await run(load)]
        steps = (self._options.sweep_steps or DEFAULT_SWEEP_STEPS) if self._options.sweep else 1
        while len(runs) < steps and (rate := sweep.next_rate(runs)) is not None:
            runs.append(await run(load.at_rate(rate)))

    def announce(self, verb: str, label: str, load: Load) -> None:
        rate = f", {load.rate:.3g} a second" if load.rate else ""
        self.notices.line(f"{verb} {label}, {load.name}{rate}")

    def keep(self, run: Run) -> Run:
        """Add a run to the series, and save that."""
        run.settings = self._settings
        self.series.runs.append(run)
        self._save()
        return run

    async def _until_signalled(self, script: Callable[[], Awaitable[None]]) -> None:
        work = asyncio.ensure_future(script())

        def interrupt() -> None:
            if self.series.stopped != INTERRUPTED:  # a second signal must not cut the clean-up
                self.series.stopped = INTERRUPTED
                work.cancel()

        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, interrupt)
        with contextlib.suppress(asyncio.CancelledError):
            await work

    async def _run(self, target: Target, load: Load, label: str, salt: str) -> Run:
        started_at = timestamp()
        stopped: str | None = INTERRUPTED
        self.announce("Running", label, load)
        progress = self._progress()
        bar = progress.add_task("", total=load.requests, failed="")
        failures: list[Record] = []

        def count(record: Record) -> None:
            failures.extend([record] if record.error else [])
            failed = f"{len(failures)} failed" if failures else ""
            progress.update(bar, advance=record.group == "main", failed=failed)

        driver = Driver(target, load, salt, count)
        before, after = await read_counters(target), None
        try:
            with progress:
                await driver.run()
            stopped = driver.lost
            if before is not None and stopped is None:
                after = await read_counters(target)
        finally:
            records = driver.records
            run = msgspec.structs.replace(
                make_run(records, self.limits, load, label),
                started_at=started_at,
                stopped=stopped,
                send_lag_ms=stats(1000 * (r.sent_s - r.due_s - r.held_s) for r in records),
                loop_lag_ms=stats(1000 * lag_s for lag_s in driver.loop_lags_s),
                server=target.describe(),
                hardware=self._hardware,
            )
            run.drafting = drafting_between(before, after) or run.drafting
            run.warnings = find_warnings(run)
            self.keep(run)
        return run

    def _progress(self) -> Progress:
        console = self.notices.console
        return Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[failed]}", style="red"),
            console=console,
            refresh_per_second=2,  # drawing takes time from the thread that reads tokens
            disable=not console.is_terminal,
        )

    @property
    def _result(self) -> Result:
        return self.series.runs[0] if self._one_run else self.series

    def _save(self) -> None:
        conclude(self.series)
        if self._file is not None:
            self._file.save(self._result)

    def _finish(self) -> None:
        """The tables are printed even if a file cannot be written."""
        try:
            self._save()
            if self._file is not None:
                self.notices.line(" ".join([*self._file.notes, f"Saved {self._file.path}"]))
            if self._options.plot is not None:
                from kvrelay.bench.report.plots import draw  # matplotlib takes a second to import

                draw(self._result, self._options.plot)
                self.notices.line(f"Drew {self._options.plot}")
        finally:
            print_result(self._result, Terminal())


def _allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
