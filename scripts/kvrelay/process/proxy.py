"""The main function of the proxy process."""

import asyncio
import contextlib
import gc
import resource
import socket
from typing import TYPE_CHECKING

from msgspec import Struct

from kvrelay.common.config import ApiConfig, ClusterConfig
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.endpoint import Endpoint
from kvrelay.proxy.http.config import HttpConfig

if TYPE_CHECKING:
    from kvrelay.proxy.cluster.cluster import Observer

BACKLOG = 4096
# libuv accepts one connection from a descriptor in each turn of the event loop, and a busy turn is
# long. With one descriptor, requests would wait unseen in the backlog while the workers idle.
ACCEPTS_PER_TURN = 16
KEEP_ALIVE_S = 75  # above clients' own limits, so that they close an idle connection first
SHUTDOWN_GRACE_S = 5
GC_THRESHOLD = 20_000  # at Python's 700, one step's futures and deltas set off a collection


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
    uvloop.run(_serve(spec, observer))


async def _serve(spec: ProxySpec, observer: "Observer") -> None:
    import uvicorn

    from kvrelay.proxy.admin import add_admin_routes
    from kvrelay.proxy.api.app import create_app
    from kvrelay.proxy.cluster.service import ClusterService
    from kvrelay.proxy.observe.routes import add_observe_routes

    endpoint = Endpoint.parse(spec.listen, spec.secret)
    with contextlib.closing(
        ClusterService(spec.cluster, endpoint, spec.secret, observer)
    ) as service:
        app = create_app(spec.api, service)
        add_admin_routes(app, service.cluster)
        add_observe_routes(app, service.cluster)
        listener = socket.socket(fileno=spec.http_fd)
        try:
            listener.listen(BACKLOG)
        except OSError as error:
            host, port = listener.getsockname()[:2]
            raise _cannot_serve(host, port, error) from None
        server = uvicorn.Server(
            uvicorn.Config(
                app,
                http="httptools",
                ws="none",
                backlog=BACKLOG,
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=KEEP_ALIVE_S,
                timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
            )
        )
        gc.freeze()  # a full collection over the libraries' objects would stall every stream
        gc.set_threshold(GC_THRESHOLD)
        service.bind()
        async with asyncio.TaskGroup() as tasks:
            control = tasks.create_task(service.run())
            await server.serve([listener, *(listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))])
            control.cancel()


def _cannot_serve(host: str, port: int, error: Exception, flags: str = "--") -> ConfigError:
    reason = getattr(error, "strerror", None) or error
    return ConfigError(
        f"cannot serve on {host} port {port}: {reason}. Try another {flags}port or {flags}host"
    )
