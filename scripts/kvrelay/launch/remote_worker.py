"""What a worker must find out for itself when its launcher is on another host."""

import os
import socket
import time
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from kvrelay.common.config import OWN_GENERATION_CONFIG, ModelInfo, ModelSource
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol.endpoint import Endpoint
from kvrelay.settings.placement import wants_gpus
from kvrelay.worker.leader import WorkerSpec

REACH_TIMEOUT_S = 60.0  # the proxy is starting too


class ModelAddress(Struct, frozen=True):
    """What another host finds a model by."""

    name: str  # a hub name, or an absolute path
    source: ModelSource  # its paths are absolute too

    @classmethod
    def of(cls, model: ModelInfo) -> Self:
        source = model.source
        if source.generation_config not in OWN_GENERATION_CONFIG:
            source = replace(source, generation_config=_located(source.generation_config))
        source = replace(
            source,
            tokenizer=source.tokenizer and _located(source.tokenizer),
            download_dir=source.download_dir and _located(source.download_dir),
        )
        return cls(_located(model.name), source)


class RemoteWorkerSpec(Struct, frozen=True, tag=True):
    worker: WorkerSpec  # the paths in its models are those of the launcher's host
    model: ModelAddress
    drafter: ModelAddress | None

    @classmethod
    def of(cls, worker: WorkerSpec) -> Self:
        drafter = worker.speculation.drafter if worker.speculation else None
        drafter_address = ModelAddress.of(drafter) if drafter else None
        return cls(worker, ModelAddress.of(worker.model), drafter_address)


def _located(name: str) -> str:
    """A folder's absolute path, or else the name as it is."""
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else name


def resolve_on_node(spec: RemoteWorkerSpec) -> WorkerSpec:
    """Checks this node's GPUs and its route to the proxy, and finds its copies of the models."""
    worker, speculation = spec.worker, spec.worker.speculation
    wants_gpus("cuda" if worker.place.on_gpu else "cpu", None)
    for address in filter(None, (spec.model, spec.drafter)):
        if os.path.isabs(address.name) and not os.path.isdir(address.name):
            raise ConfigError(
                f"there is no folder {address.name}. Put the model at that path on every node, "
                "or name one on the hub"
            )
    _wait_for_proxy(Endpoint.parse(worker.join, worker.secret))
    model = _find_copy(spec.model, worker.model)
    if spec.drafter and speculation and speculation.drafter:
        speculation = replace(speculation, drafter=_find_copy(spec.drafter, speculation.drafter))
    return replace(worker, model=model, speculation=speculation)


def _find_copy(address: ModelAddress, original: ModelInfo) -> ModelInfo:
    from kvrelay.common.checkpoint.resolve import resolve_model

    model = resolve_model(address.name, dummy=original.weights_dir is None, options=address.source)
    if model.fingerprint != original.fingerprint:
        raise ConfigError(f"its copy of {address.name} differs from the one that the proxy has")
    return model


def _wait_for_proxy(proxy: Endpoint) -> None:
    """Fails if the proxy stays out of reach, where a worker would try to join for ever."""
    if proxy.host is None:
        return
    address = (proxy.host, int(proxy.url.rpartition(":")[2]))
    deadline_s = time.monotonic() + REACH_TIMEOUT_S
    while True:
        try:
            socket.create_connection(address, timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline_s:
                raise ConfigError(
                    f"cannot reach the proxy at {proxy.url}: {error.strerror or error}. Open "
                    "that port, or choose an address that every node reaches with --listen"
                ) from None
            time.sleep(0.1)
