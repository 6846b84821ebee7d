"""The settings of the HTTP server."""

import ssl

from msgspec import Struct

DEFAULT_CLIENT_TIMEOUT_S = 30.0
DEFAULT_MAX_CONNECTIONS = 16_384
DEFAULT_REQUEST_MEMORY_BYTES = 512 << 20
DEFAULT_RESPONSE_STORE_BYTES = 256 << 20
DEFAULT_SHUTDOWN_TIMEOUT_S = 30.0


class Tls(Struct, frozen=True):
    certificate_file: str
    key_file: str | None = None
    authorities_file: str | None = None
    verify_mode: int = 0  # of clients' certificates, as in `ssl.VerifyMode`

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # With no password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(self.certificate_file, self.key_file, password="")
        if self.authorities_file is not None:
            context.load_verify_locations(self.authorities_file)
        context.verify_mode = ssl.VerifyMode(self.verify_mode)
        return context


class Cors(Struct, frozen=True):
    origins: tuple[str, ...]
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    credentials: bool = False


class HttpConfig(Struct, frozen=True, kw_only=True):
    admin_api_key: str | None = None
    public_metrics: bool = False
    tls: Tls | None = None
    cors: Cors | None = None
    root_path: str = ""  # empty, or with a slash first and none last
    client_timeout_s: float = DEFAULT_CLIENT_TIMEOUT_S
    max_connections: int = DEFAULT_MAX_CONNECTIONS
    request_memory_bytes: int = DEFAULT_REQUEST_MEMORY_BYTES
    response_store_bytes: int = DEFAULT_RESPONSE_STORE_BYTES
    shutdown_timeout_s: float = DEFAULT_SHUTDOWN_TIMEOUT_S
    shutdown_delay_s: float = 0.0
    log_requests: bool = True
    log_stats: bool = True
    otlp_traces_endpoint: str | None = None
