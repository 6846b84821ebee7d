"""Where the control plane listens, and the keys that guard it off loopback."""

import hashlib
import ipaddress
import socket
from dataclasses import dataclass
from typing import Self

import zmq
from zmq.utils import z85

from kvrelay.common.errors import ConfigError

MAX_FRAME_BYTES = 256 << 20
MIN_SECRET_CHARS = 16


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str  # in ZeroMQ's form
    host: str | None  # an IPv4 address; None for a Unix socket

    @classmethod
    def parse(cls, address: str, secret: str | None) -> Self:
        """Read `HOST:PORT`, `tcp://HOST:PORT` or `ipc://PATH`, and check that it is guarded."""
        if secret is not None and len(secret) < MIN_SECRET_CHARS:
            raise ConfigError(f"the cluster secret needs at least {MIN_SECRET_CHARS} characters")
        if address.startswith("ipc://"):
            return cls(address, None)
        name, _, port = address.removeprefix("tcp://").rpartition(":")
        if not name or "/" in name or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ConfigError(f"{address!r} is not a cluster address: use HOST:PORT or ipc://PATH")
        try:
            host = socket.gethostbyname(name)
        except (OSError, UnicodeError):
            raise ConfigError(f"the host in {address!r} has no IPv4 address") from None
        endpoint = cls(f"tcp://{host}:{int(port)}", host)
        if not endpoint.is_local and secret is None:
            raise ConfigError(
                f"{address} is not on loopback, so it needs a cluster secret: set "
                "KVRELAY_CLUSTER_SECRET to the same value for the proxy and every worker"
            )
        return endpoint

    @property
    def is_local(self) -> bool:
        return self.host is None or ipaddress.ip_address(self.host).is_loopback

    def own_address(self) -> str:
        """This host's address on the route to the endpoint."""
        if self.is_local:
            return "127.0.0.1"
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((self.host, 1))  # picks a route; nothing is sent
            except OSError as error:
                raise ConfigError(f"no route to {self.host}: {error.strerror}") from None
            return str(probe.getsockname()[0])


@dataclass(frozen=True, slots=True)
class ClusterKeys:
    """The CURVE key pairs, in Z85, that everyone who knows the secret derives alike."""

    proxy_public: bytes
    proxy_secret: bytes
    worker_public: bytes
    worker_secret: bytes

    @classmethod
    def derive(cls, secret: str) -> Self:
        # A recorded handshake allows guessing offline, so each guess is made costly.
        seed = hashlib.scrypt(
            secret.encode(errors="surrogateescape"), salt=b"kvrelay cluster", n=1 << 14, r=8, p=1
        )
        proxy, worker = (z85.encode(half) for half in (seed[:32], seed[32:]))
        return cls(zmq.curve_public(proxy), proxy, zmq.curve_public(worker), worker)
