"""`kvrelay serve`, and its two parts on their own: `kvrelay proxy` and `kvrelay worker`."""

import contextlib
import signal
import tempfile
from collections import Counter
from typing import Annotated, Any

from msgspec.structs import replace
from typer import Argument, Option

from kvrelay import settings
from kvrelay.common.config import DEFAULT_MODEL, ConfigError, ModelInfo, Role
from kvrelay.common.protocol.endpoint import Endpoint
from kvrelay.launcher import Launcher
from kvrelay.options import (
    DEFAULT_CLUSTER_ADDRESS,
    ClusterSecret,
    EngineOptions,
    LoadFormat,
    ProxyOptions,
    WorkerOptions,
)
from kvrelay.placement import place_workers
from kvrelay.process import print_error, run_then_exit, start_logging
from kvrelay.proxy.cluster.cluster import Observer
from kvrelay.proxy_process import ProxySpec, bind_http, http_url, run_proxy
from kvrelay.summary import print_summary
from kvrelay.worker_process import WorkerSpec, exit_on_sigterm, link_host, run_worker

Model = Annotated[str, Argument(help="A name on the Hugging Face Hub, or a folder.")]
Count = Annotated[int | None, Option(min=0, help="Workers in this role.", show_default=False)]
Awaited = Annotated[int, Option(min=0, help="Workers in this role to wait for at start-up.")]


def serve(
    model: Model = DEFAULT_MODEL,
    *,
    prefill: Count = None,
    decode: Count = None,
    colocated: Count = None,
    gpus: Annotated[
        str | None, Option(help="Such as 0,1: one for each rank, or one for all.")
    ] = None,
    listen: Annotated[
        str | None, Option(help="HOST:PORT at which workers join. Default: a private socket.")
    ] = None,
    load_format: LoadFormat = "auto",
    cluster_secret: ClusterSecret = None,
    proxy_options: ProxyOptions,
    engine: EngineOptions,
    worker_options: WorkerOptions,
) -> None:
    """Start a proxy and its workers on this host: by default one prefill and one decode."""
    start_logging("launcher")
    _stop_on_signals()
    roles = _roles(prefill, decode, colocated)
    settings.check_proxy(proxy_options)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        listener = stack.enter_context(bind_http(proxy_options.host, proxy_options.port))
        address = listen or f"ipc://{stack.enter_context(_private_folder())}/control"
        endpoint = Endpoint.parse(address, cluster_secret)
        link_host(worker_options, endpoint, cluster_secret)
        sizes = [settings.given_parallel_size(engine, worker_options, r) or 1 for r in roles]
        places = place_workers(len(roles), engine.device, gpus, sizes)
        settings.check_engine(engine, worker_options, places[0].on_gpu)
        if proxy_options.kv_transport == "nccl" and not places[0].on_gpu:
            raise ConfigError("--kv-transport nccl needs GPUs, and these workers are on the CPU")
        info = _resolve(model, load_format)
        settings.check_parallel_sizes(info.spec, engine, worker_options, roles)
        spec = ProxySpec(
            api=settings.api_config(info, proxy_options),
            cluster=settings.cluster_config(info, proxy_options, dict(Counter(roles))),
            listen=endpoint.url,
            secret=cluster_secret,
            http_fd=listener.fileno(),
        )
        workers = [
            WorkerSpec(
                model=info,
                role=role,
                place=place,
                engine=engine,
                worker=worker_options,
                join=endpoint.url.replace("//0.0.0.0:", "//127.0.0.1:"),
                secret=cluster_secret,
                peers=len(roles) - 1,
            )
            for role, place in zip(roles, places, strict=True)
        ]
        url = http_url(listener)
        Launcher(spec, workers, lambda up: print_summary(up, spec.api, url, endpoint.url)).run()


def proxy(
    model: Model = DEFAULT_MODEL,
    *,
    listen: Annotated[
        str, Option(help="HOST:PORT or ipc://PATH at which workers join.")
    ] = DEFAULT_CLUSTER_ADDRESS,
    prefill: Awaited = 0,
    decode: Awaited = 0,
    colocated: Awaited = 0,
    load_format: LoadFormat = "auto",
    cluster_secret: ClusterSecret = None,
    options: ProxyOptions,
) -> None:
    """Start only the proxy. Workers may start before or after it."""
    start_logging("proxy")
    settings.check_proxy(options)
    endpoint = Endpoint.parse(listen, cluster_secret)
    listener = bind_http(options.host, options.port)
    url = http_url(listener)
    info = _resolve(model, load_format)
    expected: dict[Role, int] = {"prefill": prefill, "decode": decode, "colocated": colocated}
    spec = ProxySpec(
        api=settings.api_config(info, options),
        cluster=settings.cluster_config(info, options, expected),
        listen=endpoint.url,
        secret=cluster_secret,
        http_fd=listener.detach(),
    )

    class Announcer(Observer):
        def started(self, description: dict[str, Any]) -> None:
            print_summary(description, spec.api, url, endpoint.url)

    print(f"Proxy at {url}, waiting for workers at {endpoint.url}", flush=True)
    _stop_on_signals()
    run_then_exit(lambda: run_proxy(spec, Announcer()), print_error)


def worker(
    model: Model = DEFAULT_MODEL,
    *,
    role: Annotated[Role, Option(help="It can be changed while the worker runs.")],
    join: Annotated[str, Option(help="The proxy's --listen address.")] = DEFAULT_CLUSTER_ADDRESS,
    gpus: Annotated[str | None, Option(help="One for each rank. Default: 0 and up.")] = None,
    workers_on_device: Annotated[
        int, Option(min=1, help="Take one in this many parts of the GPU, or of the cores.")
    ] = 1,
    load_format: LoadFormat = "auto",
    cluster_secret: ClusterSecret = None,
    engine: EngineOptions,
    options: WorkerOptions,
) -> None:
    """Start one worker and join a proxy. SIGTERM drains it."""
    start_logging(f"{role} worker")
    exit_on_sigterm()
    link_host(options, Endpoint.parse(join, cluster_secret), cluster_secret)
    size = settings.given_parallel_size(engine, options, role) or 1
    (place,) = place_workers(1, engine.device, gpus, [size])
    threads = max(1, place.threads // workers_on_device)
    settings.check_engine(engine, options, place.on_gpu)
    info = _resolve(model, load_format)
    settings.check_parallel_sizes(info.spec, engine, options, [role])
    spec = WorkerSpec(
        model=info,
        role=role,
        place=replace(
            place, workers_on_device=workers_on_device * place.workers_on_device, threads=threads
        ),
        engine=engine,
        worker=options,
        join=join,
        secret=cluster_secret,
    )
    run_then_exit(lambda: run_worker(spec, log_notices=True), print_error)


def _roles(prefill: int | None, decode: int | None, colocated: int | None) -> list[Role]:
    default = 0 if colocated and prefill is None and decode is None else 1
    counts: dict[Role, int] = {
        "prefill": default if prefill is None else prefill,
        "decode": default if decode is None else decode,
        "colocated": colocated or 0,
    }
    if not any(counts.values()):
        raise ConfigError("there would be no workers; to start a proxy alone, use `kvrelay proxy`")
    return [role for role, count in counts.items() for _ in range(count)]


def _resolve(model: str, load_format: str) -> ModelInfo:
    from kvrelay.common.model.resolve import resolve_model

    return resolve_model(model, dummy=load_format == "dummy")


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    # A Unix socket's path holds about 100 bytes, and $TMPDIR can take most of them.
    parent = tempfile.gettempdir()
    return tempfile.TemporaryDirectory(
        prefix="kvrelay-", dir=parent if len(parent) < 70 else "/tmp"
    )


def _stop_on_signals() -> None:
    """The first signal stops the server, and later ones cannot interrupt its clean-up."""
    stopping = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        stopping.append(signal.SIGHUP)

    def stop(*_: object) -> None:
        for number in stopping:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in stopping:
        signal.signal(number, stop)
