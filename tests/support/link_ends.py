"""Workers reduced to a pool and its links, in this process or in one of their own."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable

import torch

from kvrelay.common.engine import links as events
from kvrelay.common.transfer.nccl import configure_nccl
from kvrelay.common.transfer.pair_links import PairLinks
from support.fake_nccl import FakeGpu

HOST = "127.0.0.1"
PATIENCE_S = 30
# Longer than any test waits, so an event that does come was not caused by a deadline.
NO_DEADLINE_S = 240.0


class Pool:
    """A `BlockStore` of seeded random bytes."""

    def __init__(self, device: str | FakeGpu, seed: int, blocks: int, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self._fake = device if isinstance(device, FakeGpu) else None
        generator = torch.Generator().manual_seed(seed)
        with torch.inference_mode():  # as a model's pool may be
            words = torch.randint(1 << 62, (blocks, block_bytes // 8), generator=generator)
            self.data = words.view(torch.uint8).to("cpu" if self._fake else device)

    def gather_blocks(self, blocks: torch.Tensor, out: torch.Tensor) -> None:
        self._run("gather", lambda: torch.index_select(self.data, 0, blocks, out=out), blocks, out)

    def scatter_blocks(self, blocks: torch.Tensor, data: torch.Tensor) -> None:
        self._run("scatter", lambda: self.data.index_put_((blocks,), data), blocks, data)

    def _run(self, kernel: str, work: Callable, blocks: torch.Tensor, data: torch.Tensor) -> None:
        assert (blocks.dtype, data.dtype) == (torch.int32, torch.uint8)
        assert data.shape == (len(blocks), self.block_bytes)
        if self._fake:
            self._fake.launch(kernel, work, blocks, data)
        else:
            work()


class Events:
    """Each link's events, in order."""

    def __init__(self) -> None:
        self._queues: dict[int, queue.SimpleQueue] = defaultdict(queue.SimpleQueue)
        self._lock = threading.Lock()

    def put(self, event: events.LinkEvent) -> None:
        self._queue(event.link).put(event)

    def next(self, link: int) -> events.LinkEvent:
        return self._queue(link).get(timeout=PATIENCE_S)

    def unread(self, link: int) -> int:
        return self._queue(link).qsize()

    def done(self, link: int, number: int) -> events.TransferDone:
        event = self.next(link)
        assert isinstance(event, events.TransferDone), event
        assert event.number == number
        return event

    def closed(self, link: int) -> str | None:
        event = self.next(link)
        assert isinstance(event, events.LinkClosed), event
        return event.error

    def _queue(self, link: int) -> queue.SimpleQueue:
        with self._lock:
            return self._queues[link]


class End(PairLinks):
    def __init__(
        self,
        seed: int,
        device: str | FakeGpu = "cpu",
        blocks: int = 16,
        block_bytes: int = 512,
        timeout_s: float = NO_DEADLINE_S,
        host: str = HOST,
        on_event: Callable | None = None,
        share_memory: bool = False,
    ) -> None:
        self.device = device
        self.pool = Pool(device, seed, blocks, block_bytes)
        self.events = Events()
        on_event = on_event or self.events.put
        super().__init__(self.pool, device, host, on_event, timeout_s, share_memory=share_memory)

    def checksums(self, blocks: list[int] | None = None) -> list[int]:
        data = self.pool.data.cpu().numpy()
        return [zlib.crc32(data[block]) for block in blocks or range(len(data))]


class RemoteEnd:
    """An `End` in a child process, driven by JSON lines."""

    def __init__(self, env: dict[str, str] | None = None, **settings: object) -> None:
        self.events = Events()
        self.stray_output: list[str] = []
        self._replies: queue.SimpleQueue = queue.SimpleQueue()
        tests = os.path.dirname(os.path.dirname(__file__))
        paths = filter(None, (tests, os.environ.get("PYTHONPATH")))  # kvrelay may be found there
        self.process = subprocess.Popen(
            [sys.executable, "-m", "support.link_ends", json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **(env or {})},
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __getattr__(self, method: str) -> Callable:
        def call(*arguments: object) -> object:
            print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
            return self._replies.get(timeout=4 * PATIENCE_S)

        return call

    def leave(self) -> int:
        """Let the child's main thread return, with no call to `shutdown`."""
        self.process.stdin.close()
        code = self.process.wait(PATIENCE_S)
        self._reader.join()
        self.process.stdout.close()
        return code

    def kill(self) -> None:
        self.process.kill()
        self.leave()

    def _read(self) -> None:
        for line in self.process.stdout:
            if not line.startswith('["'):
                self.stray_output.append(line)
                continue
            kind, value = json.loads(line)
            if kind == "reply":
                self._replies.put(value)
            else:
                self.events.put(getattr(events, kind)(*value))


def join(sender, receiver, link: int, transport: str = "gloo") -> None:
    sender.connect(link, transport, receiver.listen(link, transport))
    assert sender.events.next(link) == events.LinkReady(link)
    assert receiver.events.next(link) == events.LinkReady(link)


def ship(sender, receiver, link: int, number: int, source: list[int], target: list[int]) -> None:
    sender.send(link, number, source)
    receiver.receive(link, number, len(source), target)
    sender.events.done(link, number)
    receiver.events.done(link, number)
    assert receiver.checksums(target) == sender.checksums(source)


def until(condition: Callable[[], object], pause_s: float = 0.002) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause_s)


def _serve(settings: dict) -> None:
    def say(kind: str, value: object) -> None:
        os.write(1, (json.dumps([kind, value]) + "\n").encode())

    def on_event(event: events.LinkEvent) -> None:
        say(type(event).__name__, [getattr(event, field) for field in event.__struct_fields__])

    configure_nccl(HOST)
    end = End(**settings, on_event=on_event)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        say("reply", getattr(end, method)(*arguments))


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
