"""The flags with which an operator guards, stops and watches a server."""

import json
import math
import ssl
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Struct

from kvrelay.common.errors import ConfigError
from kvrelay.proxy.http import config as http
from kvrelay.settings.options import DEFAULT_HOST, flag

LOG_LEVEL_VARIABLE = "KVRELAY_LOG_LEVEL"
LOG_FORMAT_VARIABLE = "KVRELAY_LOG_FORMAT"
_OWN_PREFIXES = (
    *("/v1/", "/health/", "/admin/", "/metrics/", "/status/", "/cluster/", "/version/"),
    *("/tokenize/", "/detokenize/", "/openapi.json/"),
)


class LogOptions(Struct, frozen=True, kw_only=True):
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        flag(
            "Logs",
            "The lowest level that is logged.",
            *("--log-level", "--uvicorn-log-level"),
            envvar=LOG_LEVEL_VARIABLE,
            case_sensitive=False,
        ),
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"],
        flag("Logs", "json: one object on each line.", envvar=LOG_FORMAT_VARIABLE),
    ] = "text"


class ProbeOptions(Struct, frozen=True, kw_only=True):
    probe_port: Annotated[
        int | None,
        flag("Probes", "Serve /health/live and /health/ready on this port.", min=1, max=65535),
    ] = None
    probe_host: Annotated[
        str | None, flag("Probes", f"The address of those probes. Default: {DEFAULT_HOST}.")
    ] = None


class HttpOptions(Struct, frozen=True, kw_only=True):
    admin_api_key: Annotated[
        str | None,
        flag(
            "Access",
            "The bearer token for /admin, which then takes no other.",
            envvar="KVRELAY_ADMIN_API_KEY",
        ),
    ] = None
    public_metrics: Annotated[
        bool, flag("Access", "Serve /metrics without the API key.", "--public-metrics")
    ] = False
    ssl_certfile: Annotated[
        str | None, flag("Access", "Serve HTTPS with this certificate chain, in PEM.")
    ] = None
    ssl_keyfile: Annotated[
        str | None, flag("Access", "The certificate's private key, if that file lacks it.")
    ] = None
    ssl_ca_certs: Annotated[
        str | None, flag("Access", "The authorities that clients' certificates are checked by.")
    ] = None
    ssl_cert_reqs: Annotated[
        int,
        flag("Access", "Clients' certificates: 0 unused, 1 optional, 2 required.", min=0, max=2),
    ] = 0
    allowed_origins: Annotated[
        str | None,
        flag("Access", "Origins whose pages may call the API (CORS): one, or a JSON list."),
    ] = None
    allowed_methods: Annotated[
        str | None, flag("Access", "The methods that those pages may use. Default: all.")
    ] = None
    allowed_headers: Annotated[
        str | None, flag("Access", "The headers that those pages may send. Default: all.")
    ] = None
    allow_credentials: Annotated[
        bool, flag("Access", "Let those pages send cookies.", "--allow-credentials")
    ] = False
    root_path: Annotated[
        str, flag("Access", "The path under which a reverse proxy offers this server.")
    ] = ""

    client_timeout: Annotated[
        float, flag("Limits", "Seconds for which a client may stop sending or reading.", min=0.1)
    ] = http.DEFAULT_CLIENT_TIMEOUT_S
    max_connections: Annotated[
        int, flag("Limits", "Past this many, the connection idle for longest is closed.", min=1)
    ] = http.DEFAULT_MAX_CONNECTIONS
    request_memory_mib: Annotated[
        int, flag("Limits", "The proxy's memory for all open requests together.", min=1)
    ] = http.DEFAULT_REQUEST_MEMORY_BYTES >> 20
    response_store_mib: Annotated[
        int, flag("Limits", "The proxy's memory for stored responses. 0 stores none.", min=0)
    ] = http.DEFAULT_RESPONSE_STORE_BYTES >> 20
    shutdown_timeout: Annotated[
        float, flag("Stopping", "Seconds that open requests get to finish after SIGTERM.", min=0)
    ] = http.DEFAULT_SHUTDOWN_TIMEOUT_S
    shutdown_delay: Annotated[
        float,
        flag(
            "Stopping",
            "Seconds before that in which readiness fails and new requests are still served, "
            "so that a load balancer can react.",
            min=0,
        ),
    ] = 0.0

    disable_log_requests: Annotated[
        bool,
        flag(
            "Logs",
            "Log no line for each request.",
            *("--disable-log-requests", "--no-enable-log-requests", "--disable-uvicorn-access-log"),
        ),
    ] = False
    disable_log_stats: Annotated[
        bool, flag("Logs", "Log no statistics under load.", "--disable-log-stats")
    ] = False
    otlp_traces_endpoint: Annotated[
        str | None, flag("Logs", "Export a trace of each request to this OTLP receiver.")
    ] = None


def http_config(options: HttpOptions, api_key: str | None) -> http.HttpConfig:
    """Refuses what cannot be honoured, so call it before a model is downloaded."""
    for name in ("client_timeout", "shutdown_timeout", "shutdown_delay"):
        if not math.isfinite(getattr(options, name)):
            raise ConfigError(f"{_spelled(name)} must be a finite number")
    if options.admin_api_key is not None and not options.admin_api_key.strip():
        raise ConfigError("--admin-api-key is empty")
    if api_key is not None and options.admin_api_key == api_key:
        raise ConfigError("--admin-api-key must differ from --api-key")
    root_path = options.root_path.rstrip("/")
    if root_path and (root_path[0] != "/" or quote(root_path) != root_path):
        raise ConfigError(f"--root-path must be a plain path such as /llm, not {root_path!r}")
    if f"{root_path}/".startswith(_OWN_PREFIXES):
        raise ConfigError(f"--root-path {root_path} cannot be told from the server's own paths")
    return http.HttpConfig(
        admin_api_key=options.admin_api_key,
        public_metrics=options.public_metrics,
        tls=_tls(options),
        cors=_cors(options),
        root_path=root_path,
        client_timeout_s=options.client_timeout,
        max_connections=options.max_connections,
        request_memory_bytes=options.request_memory_mib << 20,
        response_store_bytes=options.response_store_mib << 20,
        shutdown_timeout_s=options.shutdown_timeout,
        shutdown_delay_s=options.shutdown_delay,
        log_requests=not options.disable_log_requests,
        log_stats=not options.disable_log_stats,
        otlp_traces_endpoint=_otlp_endpoint(options.otlp_traces_endpoint),
    )


def _tls(options: HttpOptions) -> http.Tls | None:
    _need(options, "ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
    _need(options, "ssl_ca_certs", "ssl_cert_reqs")
    _need(options, "ssl_cert_reqs", "ssl_ca_certs")
    if options.ssl_certfile is None:
        return None
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        if (path := getattr(options, name)) is not None and not Path(path).is_file():
            raise ConfigError(f"{_spelled(name)}: there is no file {path!r}")
    tls = http.Tls(
        options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs, options.ssl_cert_reqs
    )
    try:
        tls.context()
    except (ssl.SSLError, OSError) as error:
        raise ConfigError(
            "the --ssl files must be readable PEM, with the certificate's own key and no "
            f"passphrase: {error}"
        ) from None
    return tls


def _cors(options: HttpOptions) -> http.Cors | None:
    _need(options, "allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials")
    if options.allowed_origins is None:
        return None
    lists = (_names(options, f"allowed_{name}") for name in ("origins", "methods", "headers"))
    origins, methods, headers = lists
    for origin in origins:
        if origin not in ("*", "null") and (origin.count("/") != 2 or "://" not in origin):
            raise ConfigError(
                f"--allowed-origins: {origin!r} is not an origin such as https://example.com"
            )
    return http.Cors(origins, methods, headers, options.allow_credentials)


def _names(options: HttpOptions, name: str) -> tuple[str, ...]:
    given: str = "*" if (value := getattr(options, name)) is None else value.strip()
    try:
        return msgspec.json.decode(
            given if given.startswith("[") else json.dumps([given]), type=tuple[str, ...]
        )
    except msgspec.DecodeError as error:
        raise ConfigError(f"{_spelled(name)} is not a JSON list of strings: {error}") from None


def _otlp_endpoint(given: str | None) -> str | None:
    if given is None:
        return None
    try:
        url = urlsplit(given if "://" in given else f"grpc://{given}")
        usable = url.scheme in ("grpc", "http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError(
            "--otlp-traces-endpoint takes grpc://HOST:4317 or http://HOST:4318/v1/traces, "
            f"not {given!r}"
        )
    parts = ("", ".sdk", ".exporter", ".exporter.otlp", ".exporter.otlp.proto.grpc")
    if not all(find_spec(f"opentelemetry{part}") for part in parts):
        raise ConfigError("--otlp-traces-endpoint needs the otel extra: pip install '.[otel]'")
    return url.geturl()


def _need(options: HttpOptions, needed: str, *dependents: str) -> None:
    for name in dependents:
        if getattr(options, name) and not getattr(options, needed):
            raise ConfigError(f"{_spelled(name)} needs {_spelled(needed)}")


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"
