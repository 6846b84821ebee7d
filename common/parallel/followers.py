"""The leader's side of its follower processes: it starts, messages, monitors and kills them."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import msgspec
from msgspec.structs import replace

from kvrelay.common.engine.links import LinkEvent
from kvrelay.common.errors import ConfigError
from kvrelay.common.models.cuts import Shard
from kvrelay.common.parallel import messages as pm
from kvrelay.common.parallel.pipe import Pipe, frame
from kvrelay.common.parallel.rendezvous import RankLost, RendezvousStore
from kvrelay.common.protocol.messages import Rank

PING_S = 0.25
# The silence limit until a proxy sets one. On a busy host, importing torch holds the GIL for long.
FIRST_SILENCE_S = 120.0
_CAUSE_S = 0.2  # a rank's death may be noticed this long after the errors that it causes in others
_EXPLAIN_S = 2.0
_REAP_S = 10.0

# These signals reach a whole process group or service. Only the leader acts on them.
LEADERS_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(eq=False, slots=True)
class _Follower:
    rank: int
    process: subprocess.Popen[bytes]
    pipe: Pipe[pm.ToLeader]
    steps: deque[Future[list[int]]] = field(default_factory=deque)  # unfinished, oldest first
    unanswered: int = 0  # pings
    cpu_s: float = 0.0
    failure: pm.FollowerFailed | None = None

    def __str__(self) -> str:
        return f"rank {self.rank} (pid {self.process.pid})"


class Followers:
    """Ranks 1 and up, as child processes. There may be none. The loss of one ends them all.

    `on_lost` and `on_rank_link_event` are called from other threads, `on_lost` first.
    """

    def __init__(self, module: str, count: int) -> None:
        """`python -m module NAME FD` is a follower."""
        self.rendezvous = RendezvousStore(self.tell_all)
        self.silence_s = FIRST_SILENCE_S
        self.on_lost: Callable[[Exception], None] = lambda error: None
        self.on_rank_link_event: Callable[[LinkEvent], None] = lambda event: None
        self.ranks: tuple[Rank, ...] = ()  # `wait_ready` fills in this and `notices`
        self.notices: list[str] = []
        self._module = module
        self._count = count
        self._all: list[_Follower] = []
        # A follower that has gone, or the leader's own reason to end them all.
        self._ended: SimpleQueue[_Follower | Exception] = SimpleQueue()
        self._steps_lock = threading.Lock()
        self._started, self._reaped = threading.Event(), threading.Event()
        self._supervisor = threading.Thread(
            target=self._supervise, name="rank-supervisor", daemon=True
        )

    def __len__(self) -> int:
        return self._count

    @property
    def cpu_s(self) -> float:
        return sum(follower.cpu_s for follower in self._all)

    def start(self) -> None:
        """Start the processes, which import their modules and then wait for `set_up`."""
        if self._count:
            self._supervisor.start()
            self._started.wait()
            self.rendezvous.check()

    def set_up(self, leader_setup: pm.Setup) -> None:
        for rank, device in enumerate(leader_setup.devices[1:], 1):
            config = replace(leader_setup.config, device=device, shard=Shard(rank, 1 + self._count))
            setup = msgspec.msgpack.encode(replace(leader_setup, config=config))
            self.tell(rank, pm.StoreEntry("setup", setup))

    def wait_ready(self, leader_setup: pm.Setup) -> None:
        for follower in self._all:
            entry = self.rendezvous.look_up(f"ready/{follower.rank}")
            ready = msgspec.msgpack.decode(entry, type=pm.Ready)
            device = leader_setup.devices[follower.rank]
            self.ranks += (Rank(follower.process.pid, device, ready.device_id),)
            self.notices += ready.notices

    def tell(self, rank: int, message: pm.ToFollower) -> None:
        self._all[rank - 1].pipe.send(message)

    def tell_all(self, message: pm.ToFollower) -> None:
        data = frame(message)
        for follower in self._all:
            follower.pipe.send_frame(data)

    def sample(self, masks: dict[int, bytes]) -> list[Future[list[int]]]:
        """Each follower's tokens for the last plan sent to it, once its step has ended."""
        steps: list[Future[list[int]]] = [Future() for _ in self._all]
        with self._steps_lock:
            for follower, step in zip(self._all, steps, strict=True):
                if self.rendezvous.failure is None:
                    follower.steps.append(step)
                else:
                    step.set_exception(self.rendezvous.failure)
        self.tell_all(pm.Sample(masks))
        return steps

    def explain(self, error: Exception) -> Exception:
        """Stop the followers. Returns the lost rank that caused `error`, if any, or `error`."""
        if not self._count or isinstance(error, ConfigError | RankLost):
            return self.rendezvous.failure or error
        if self.rendezvous.await_failure(_EXPLAIN_S) is None:
            self._ended.put(error)  # queued after any lost rank that is still being diagnosed
        return self.rendezvous.await_failure(2 * _REAP_S) or error

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (cause := self.explain(error)) is error:
                raise
            raise cause from None

    def close(self, abort_s: float = 0.0) -> None:
        """Kill the followers, which hold no state worth a graceful exit. Safe to repeat.

        `abort_s` is the time to wait for the collectives to be freed, if this process goes on.
        """
        self._ended.put(RankLost("this worker's other ranks have been stopped"))
        if self._supervisor.is_alive() and self._supervisor is not threading.current_thread():
            self._reaped.wait(2 * _REAP_S)
            self._supervisor.join(abort_s)

    def _supervise(self) -> None:
        """Start and monitor the followers. Linux kills them when their parent thread ends."""
        error: Exception
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, LEADERS_SIGNALS)  # a child inherits the mask
            for rank in range(1, 1 + self._count):
                self._all.append(self._spawn(rank))
        except OSError as cause:
            error = ConfigError(f"a rank's process cannot be started: {cause}")
        else:
            for follower in self._all:
                name = f"rank-{follower.rank}"
                threading.Thread(target=self._read, args=[follower], name=name, daemon=True).start()
            self._started.set()
            error = self._watch()
        self._end_all(error)

    def _spawn(self, rank: int) -> _Follower:
        ours, theirs = socket.socketpair()
        with theirs:
            name = f"worker-{os.getpid()}-rank-{rank}"
            process = subprocess.Popen(
                # -P keeps the current folder, which may hold any module, off the import path.
                [sys.executable, "-P", "-m", self._module, name, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        return _Follower(rank, process, Pipe(ours, pm.ToLeader))

    def _watch(self) -> Exception:
        """Ping the followers until there is a reason to stop them, and return that reason."""
        while True:
            with suppress(Empty):
                ended = self._ended.get(timeout=PING_S)
                return ended if isinstance(ended, Exception) else self._lose(self._cause(ended))
            # Pings are counted, not seconds, so that a pause of the leader is not blamed on them.
            for follower in self._all:
                if follower.unanswered * PING_S > self.silence_s:
                    return self._lose(RankLost(f"{follower} was silent for {self.silence_s:g} s"))
                follower.unanswered += 1
            self.tell_all(pm.RankPing())

    def _cause(self, first: _Follower) -> Exception:
        if first.failure is not None and not first.failure.is_config:
            time.sleep(_CAUSE_S)
            others = (self._ended.get() for _ in range(self._ended.qsize()))
            silent = (f for f in others if isinstance(f, _Follower) and f.failure is None)
            first = next(silent, first)
        if (failure := first.failure) is not None:
            if failure.is_config:
                return ConfigError(failure.reason)
            return RankLost(f"{first} failed: {failure.reason}")
        try:
            status = first.process.wait(_EXPLAIN_S / 2)
        except subprocess.TimeoutExpired:  # freeing GPU memory takes a while
            return RankLost(f"{first} is exiting")
        if status < 0:
            return RankLost(f"{first} was ended by signal {-status} ({signal.strsignal(-status)})")
        return RankLost(f"{first} exited with status {status}")

    def _lose(self, error: Exception) -> Exception:
        self._kill()
        self.on_lost(error)
        return error

    def _end_all(self, failure: Exception) -> None:
        with self._steps_lock:
            self.rendezvous.fail(failure)
            unfinished = [step for follower in self._all for step in follower.steps]
            for follower in self._all:
                follower.steps.clear()
        self._kill()
        self._started.set()
        self._reaped.set()
        for step in unfinished:
            step.set_exception(failure)
        self.rendezvous.on_failure()

    def _kill(self) -> None:
        """Kill and reap the followers, so that a replacement worker finds their devices free."""
        for follower in self._all:
            follower.process.kill()
        deadline_s = time.monotonic() + _REAP_S
        for follower in self._all:
            with suppress(subprocess.TimeoutExpired):
                follower.process.wait(max(0, deadline_s - time.monotonic()))

    def _read(self, follower: _Follower) -> None:
        try:
            for message in follower.pipe:
                follower.unanswered = 0
                match message:
                    case pm.Sampled(tokens):
                        with self._steps_lock:
                            step = follower.steps.popleft() if follower.steps else None
                        if step is not None:
                            step.set_result(tokens)
                    case pm.RankPong(cpu_s):
                        follower.cpu_s = cpu_s
                    case pm.StoreEntry(key, value):
                        self.rendezvous.publish(key, value)
                    case pm.FollowerFailed():
                        follower.failure = message
                        break
                    case _:
                        self.on_rank_link_event(message)
        finally:
            self._ended.put(follower)
            follower.pipe.close()
