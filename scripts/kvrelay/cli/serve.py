"""`kvrelay serve`, and its two parts on their own: `kvrelay proxy` and `kvrelay worker`."""

import contextlib
import logging
import os
import signal
from collections import Counter
from functools import partial
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from typer import Argument, Context, Option

from kvrelay.common.config import DEFAULT_MODEL, Role
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.endpoint import Endpoint
from kvrelay.launch.launcher import Launcher
from kvrelay.launch.one_gpu import ONE_GPU_NOTICE, colocates_by_default
from kvrelay.launch.sites import ThisHost, on_ray
from kvrelay.launch.summary import print_summary
from kvrelay.process.imports import import_transformers_alone
from kvrelay.process.lifecycle import print_error, run_then_exit
from kvrelay.process.logs import start_logging, tell
from kvrelay.process.proxy import ProxySpec, bind_http, http_url, run_proxy, stopping_signals
from kvrelay.proxy.cluster.cluster import Observer
from kvrelay.proxy.http.config import HttpConfig
from kvrelay.settings import configs
from kvrelay.settings.model import ModelOptions, RequestOptions, find_model
from kvrelay.settings.operation import HttpOptions, LogOptions, ProbeOptions, http_config
from kvrelay.settings.options import (
    API_KEY_VARIABLE,
    DEFAULT_CLUSTER_ADDRESS,
    DEFAULT_LOAD_FORMAT,
    ClusterSecret,
    EngineOptions,
    LoadFormat,
    ProxyOptions,
    WorkerOptions,
)
from kvrelay.settings.placement import count_all_gpus, place_workers
from kvrelay.settings.speculation import find_speculation
from kvrelay.worker.leader import WorkerSpec, exit_on_sigterm, link_host, run_worker
from kvrelay.worker.probes import serve_probes

log = logging.getLogger(__name__)

ModelName = Annotated[str, Argument(help="A name on the Hugging Face Hub, or a folder.")]
WorkerCount = Annotated[
    int | None, Option(min=0, help="The number of workers in this role.", show_default=False)
]
AwaitedCount = Annotated[int, Option(min=0, help="Workers in this role to wait for at start-up.")]


def serve(
    context: Context,
    model: ModelName = DEFAULT_MODEL,
    *,
    prefill: WorkerCount = None,
    decode: WorkerCount = None,
    colocated: WorkerCount = None,
    gpus: Annotated[
        str | None,
        Option(
            help="GPU numbers such as 0,1: one for each rank, or one that all ranks share. "
            "all: choose the workers and their parallel sizes to fill every GPU."
        ),
    ] = None,
    listen: Annotated[
        str | None,
        Option(help="HOST:PORT at which workers join. Default: a private socket, or a free port."),
    ] = None,
    launcher: Annotated[
        Literal["local", "ray"], Option(help="ray: put the workers on a running Ray cluster.")
    ] = "local",
    ray_address: Annotated[
        str | None, Option(help="The Ray head's HOST:PORT. Default: RAY_ADDRESS, or this host's.")
    ] = None,
    load_format: LoadFormat = DEFAULT_LOAD_FORMAT,
    cluster_secret: ClusterSecret = None,
    model_options: ModelOptions,
    request_options: RequestOptions,
    proxy_options: ProxyOptions,
    http_options: HttpOptions,
    log_options: LogOptions,
    engine: EngineOptions,
    worker_options: WorkerOptions,
) -> None:
    """Start a proxy and its workers: one prefill and one decode, or on one GPU one colocated."""
    start_logging("launcher", log_options)
    _stop_on_signals()
    counts: dict[Role, int | None] = {"prefill": prefill, "decode": decode, "colocated": colocated}
    roles = configs.worker_roles(counts)
    configs.check_proxy(proxy_options)
    http = _http_config(http_options, proxy_options)
    if listen is None:
        configs.check_sized_roles(worker_options, roles)
    if ray_address is not None and launcher != "ray":
        raise ConfigError("--ray-address needs --launcher ray")
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        listener = stack.enter_context(bind_http(proxy_options.host, proxy_options.port))
        _import_transformers()
        where = (listen, cluster_secret, gpus, engine, worker_options)
        site = on_ray(stack, ray_address, *where) if launcher == "ray" else ThisHost(stack, *where)
        configs.check_engine(engine, worker_options, site.on_gpu)
        if proxy_options.disaggregate == "auto":
            worker_options = configs.for_auto(engine, worker_options, site.on_gpu)
        if proxy_options.kv_transport == "nccl" and not site.on_gpu:
            raise ConfigError("--kv-transport nccl needs GPUs, and these workers are on the CPU")
        size = configs.parallel_size(engine, worker_options, "colocated")
        if one_worker := colocates_by_default(site.gpu_count, gpus, size, _given_flags(context)):
            counts["colocated"] = 1
            roles = configs.worker_roles(counts)
        sizes = [configs.parallel_size(engine, worker_options, role) for role in roles]
        places = [] if gpus == "all" else site.place(sizes)
        memory_bytes = site.gpu_memory_bytes() if gpus == "all" else []
        if one_worker:
            tell(ONE_GPU_NOTICE)
        template = configs.read_template(proxy_options.chat_template)
        check = configs.model_check(engine, worker_options)
        info = find_model(model, load_format, model_options, request_options, template, check)
        speculation = find_speculation(engine, info)
        if gpus == "all":
            from kvrelay.launch.gpu_plan import GpuPlanner

            planner = GpuPlanner(
                info.spec, engine, worker_options, counts, memory_bytes, speculation
            )
            plan, places = site.place_on_all_gpus(planner)
            roles = plan.roles
        cluster = configs.cluster_config(info, proxy_options, dict(Counter(roles)))
        spec = ProxySpec(
            api=configs.api_config(info, proxy_options),
            cluster=replace(cluster, supervised=True),
            listen=site.listen,
            secret=site.secret,
            http_fd=listener.fileno(),
            http=http,
        )
        workers = [
            WorkerSpec(
                model=info,
                role=role,
                place=place,
                engine=engine,
                worker=worker_options,
                join=site.join,
                secret=site.secret,
                peers=len(roles) - 1,
                peer_sizes=tuple({len(other.devices) for other in places}),
                log=log_options,
                speculation=speculation,
            )
            for role, place in zip(roles, places, strict=True)
        ]
        announce = partial(
            print_summary,
            api=spec.api,
            url=http_url(listener, secure=http.tls is not None),
            join_address=site.listen if site.secret == cluster_secret else None,
        )
        Launcher(spec, workers, announce, site.start_worker).run()


def proxy(
    model: ModelName = DEFAULT_MODEL,
    *,
    listen: Annotated[
        str, Option(help="HOST:PORT or ipc://PATH at which workers join.")
    ] = DEFAULT_CLUSTER_ADDRESS,
    prefill: AwaitedCount = 0,
    decode: AwaitedCount = 0,
    colocated: AwaitedCount = 0,
    load_format: LoadFormat = DEFAULT_LOAD_FORMAT,
    cluster_secret: ClusterSecret = None,
    model_options: ModelOptions,
    request_options: RequestOptions,
    options: ProxyOptions,
    http_options: HttpOptions,
    log_options: LogOptions,
) -> None:
    """Start only the proxy. Workers may start before or after it."""
    start_logging("proxy", log_options)
    configs.check_proxy(options)
    http = _http_config(http_options, options)
    endpoint = Endpoint.parse(listen, cluster_secret)
    listener = bind_http(options.host, options.port)
    url = http_url(listener, secure=http.tls is not None)
    _import_transformers()
    template = configs.read_template(options.chat_template)
    info = find_model(model, load_format, model_options, request_options, template)
    expected: dict[Role, int] = {"prefill": prefill, "decode": decode, "colocated": colocated}
    spec = ProxySpec(
        api=configs.api_config(info, options),
        cluster=configs.cluster_config(info, options, expected),
        listen=endpoint.url,
        secret=cluster_secret,
        http_fd=listener.detach(),
        http=http,
    )

    class Announcer(Observer):
        def started(self, description: dict[str, Any]) -> None:
            print_summary(description, spec.api, url, endpoint.url)

    tell(f"Proxy at {url}, waiting for workers at {endpoint.url}")
    _stop_on_signals()
    run_then_exit(lambda: run_proxy(spec, Announcer()), print_error)


def worker(
    model: ModelName = DEFAULT_MODEL,
    *,
    role: Annotated[Role, Option(help="The worker's role, which can change later.")],
    join: Annotated[str, Option(help="The proxy's --listen address.")] = DEFAULT_CLUSTER_ADDRESS,
    gpus: Annotated[
        str | None,
        Option(help="GPU numbers, one for each rank. Default: from 0 up. all: a rank on each."),
    ] = None,
    workers_on_device: Annotated[
        int, Option(min=1, help="The number of workers that split this GPU's memory, or the cores.")
    ] = 1,
    load_format: LoadFormat = DEFAULT_LOAD_FORMAT,
    cluster_secret: ClusterSecret = None,
    model_options: ModelOptions,
    engine: EngineOptions,
    options: WorkerOptions,
    log_options: LogOptions,
    probe_options: ProbeOptions,
) -> None:
    """Start one worker and join a proxy. SIGTERM drains it."""
    start_logging(f"{role} worker", log_options)
    exit_on_sigterm()
    probes = serve_probes(probe_options)
    link_host(options, Endpoint.parse(join, cluster_secret), cluster_secret)
    _import_transformers()
    size, all_gpus = configs.parallel_size(engine, options, role), 1
    if gpus == "all":
        given = configs.given_parallel_size(engine, options, role)
        size, gpus = count_all_gpus(engine.device, given), None
        all_gpus = size if given is None else 1
    (place,) = place_workers(1, engine.device, gpus, [size])
    threads = max(1, place.threads // workers_on_device)
    configs.check_engine(engine, options, place.on_gpu)
    check = configs.model_check(engine, options, all_gpus)
    info = find_model(model, load_format, model_options, check=check)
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
        speculation=find_speculation(engine, info),
    )
    run_then_exit(lambda: run_worker(spec, log_notices=True, probes=probes), print_error)


def _given_flags(context: Context) -> list[str]:
    """Those on the command line, even with their default values."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]


def _import_transformers() -> None:
    """Its warnings about a config become records of ours, in the format that was asked for."""
    import_transformers_alone()
    theirs = logging.getLogger("transformers")
    theirs.handlers.clear()
    theirs.propagate = True


def _http_config(options: HttpOptions, proxy_options: ProxyOptions) -> HttpConfig:
    keys = configs.api_keys(proxy_options)
    if options.admin_api_key in keys:
        raise ConfigError("--admin-api-key must differ from --api-key")
    if not keys and os.environ.get("VLLM_API_KEY"):
        log.warning(
            "VLLM_API_KEY is not read, so this server asks for no key. Set %s.", API_KEY_VARIABLE
        )
    return http_config(options, proxy_options.api_key)


def _stop_on_signals() -> None:
    """The first signal stops the server, and later ones cannot interrupt its clean-up."""
    stopping = stopping_signals()

    def stop(*_: object) -> None:
        for number in stopping:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in stopping:
        signal.signal(number, stop)
