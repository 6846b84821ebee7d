"""The main function of the proxy process."""

import asyncio
import contextlib
import ctypes
import gc
import resource
import signal
import socket
import sys
from typing import TYPE_CHECKING

from msgspec import Struct

from kvrelay.common.config import ApiConfig, ClusterConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.endpoint import Endpoint
from kvrelay.process.logs import never_block
from kvrelay.proxy.http.budget import MemoryBudget
from kvrelay.proxy.http.config import HttpConfig

if TYPE_CHECKING:
    from kvrelay.proxy.cluster.cluster import Observer
    from kvrelay.proxy.http.server import HttpServer

# A launcher sends these. A service manager may send SIGTERM to all of its processes, and the
# launcher's word must not then count as a second signal.
DRAIN_SIGNAL, STOP_SIGNAL = signal.SIGUSR1, signal.SIGUSR2
GC_THRESHOLD = 20_000  # at Python's 700, one step's futures and deltas set off a collection
SWITCH_INTERVAL_S = 0.001  # the loop waits this long for the GIL, and Python's 5 ms would add up
TRIM_BYTES = 32 << 20


class ProxySpec(Struct, frozen=True, kw_only=True, tag=True):
    api: ApiConfig
    cluster: ClusterConfig
    listen: str
    secret: str | None
    http_fd: int
    http: HttpConfig = HttpConfig()


def bind_http(host: str, port: int, flags: str = "--") -> socket.socket:
    """Take the port before anything slow starts, so that a busy one is reported at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_serve(host, port, error, flags) from None
    return listener


def http_url(listener: socket.socket, secure: bool = False) -> str:
    """Where a client on this host reaches the server."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if secure else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def run_proxy(spec: ProxySpec, observer: "Observer") -> None:
    import uvloop

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the usual 1,024 is fewer than our streams
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with never_block():
        uvloop.run(_serve(spec, observer))


async def _serve(spec: ProxySpec, observer: "Observer") -> None:
    from kvrelay.proxy.admin import add_admin_routes
    from kvrelay.proxy.api.app import create_app
    from kvrelay.proxy.cluster.service import ClusterService
    from kvrelay.proxy.http.request_log import log_request
    from kvrelay.proxy.http.server import BACKLOG, HttpServer
    from kvrelay.proxy.http.stats_log import log_statistics
    from kvrelay.proxy.http.supervisor import Supervisor
    from kvrelay.proxy.observe.routes import add_observe_routes

    endpoint, model_name = Endpoint.parse(spec.listen, spec.secret), spec.api.served_model_names[0]
    with contextlib.ExitStack() as stack:
        service = ClusterService(spec.cluster, endpoint, spec.secret, observer)
        stack.callback(service.close)
        supervisor = Supervisor(spec.http)
        if spec.http.otlp_traces_endpoint is not None:
            from kvrelay.proxy.http.tracing import Tracing

            tracing = Tracing(spec.http.otlp_traces_endpoint, model_name)
            stack.callback(tracing.close)
            supervisor.on_ended.append(tracing.export)
        if spec.http.log_requests:
            supervisor.on_ended.append(log_request)
        app = create_app(spec.api, service, supervisor)
        service.cluster.formats = app.state.formats
        add_admin_routes(app, service.cluster)
        monitor = add_observe_routes(
            app, service.cluster, model_name=model_name, stopping=supervisor.stopping
        )
        listener = socket.socket(fileno=spec.http_fd)
        try:
            listener.listen(BACKLOG)
        except OSError as error:
            host, port = listener.getsockname()[:2]
            raise _cannot_serve(host, port, error) from None
        server = HttpServer(app, supervisor)
        _stop_on_signals(server)
        gc.freeze()  # a full collection over the libraries' objects would stall every stream
        gc.set_threshold(GC_THRESHOLD)
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        service.bind()
        async with asyncio.TaskGroup() as tasks:
            beside = [tasks.create_task(service.run())]
            beside.append(tasks.create_task(_return_memory(supervisor.budget)))
            if spec.http.log_stats:
                beside.append(tasks.create_task(log_statistics(monitor, supervisor.budget)))
            await server.serve(listener)
            for task in beside:
                task.cancel()
        service.say_goodbye()


async def _return_memory(budget: MemoryBudget) -> None:
    """glibc keeps what is freed, where Python's small objects and other threads cannot use it."""
    trim, trimmed_at = getattr(ctypes.CDLL(None), "malloc_trim", None), 0
    while trim is not None:
        await asyncio.sleep(0.25)
        if budget.released_bytes - trimmed_at > TRIM_BYTES:
            trimmed_at = budget.released_bytes
            await asyncio.to_thread(trim, 0)


def stopping_signals() -> list[signal.Signals]:
    hang_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # it is ignored under nohup
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hang_up]


def _stop_on_signals(server: "HttpServer") -> None:
    """The first SIGTERM drains. Any other signal stops at once."""
    loop = asyncio.get_running_loop()
    actions = dict.fromkeys([*stopping_signals(), STOP_SIGNAL], server.stop)
    actions[DRAIN_SIGNAL] = actions[signal.SIGTERM] = server.drain

    def handle(number: int) -> None:
        actions[signal.Signals(number)]()
        if number == signal.SIGTERM:
            actions[signal.SIGTERM] = server.stop

    for number in actions:
        loop.add_signal_handler(number, handle, number)


def _cannot_serve(host: str, port: int, error: Exception, flags: str = "--") -> ConfigError:
    reason = getattr(error, "strerror", None) or error
    return ConfigError(
        f"cannot serve on {host} port {port}: {reason}. Try another {flags}port or {flags}host"
    )
