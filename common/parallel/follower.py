"""A follower rank: it runs the leader's steps and link commands, and decides nothing."""

import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NoReturn

import msgspec

from kvrelay.common.engine.step import Runner, StepPlan, StepResult
from kvrelay.common.errors import ConfigError
from kvrelay.common.parallel import messages as pm
from kvrelay.common.parallel.pipe import Pipe
from kvrelay.common.parallel.rendezvous import RendezvousStore


class Follower:
    """The reader thread never waits for the device, so it answers pings during a step."""

    def __init__(self, leader: socket.socket) -> None:
        self._pipe: Pipe[pm.ToFollower] = Pipe(leader, pm.ToFollower)
        self.tell_leader = self._pipe.send
        self.rendezvous = RendezvousStore(self._pipe.send)
        self._steps: SimpleQueue[pm.Forward | pm.Sample] = SimpleQueue()
        self._on_rank_link_command: Callable[[pm.RankLinkCommand], None] = lambda command: None

    def listen(self) -> None:
        threading.Thread(target=self._read, name="leader", daemon=True).start()

    def setup(self) -> pm.Setup:
        return msgspec.msgpack.decode(self.rendezvous.look_up("setup"), type=pm.Setup)

    def serve(
        self,
        rank: int,
        ready: pm.Ready,
        runner: Runner,
        on_rank_link_command: Callable[[pm.RankLinkCommand], None],
    ) -> NoReturn:
        self._on_rank_link_command = on_rank_link_command
        self.rendezvous.publish(f"ready/{rank}", msgspec.msgpack.encode(ready))
        plan = StepPlan()
        while True:
            match self._steps.get():
                case pm.Forward(plan):
                    runner.forward(plan)
                case pm.Sample(masks):
                    runner.sample(plan, masks).add_done_callback(self._report_step)

    def fail(self, error: BaseException) -> NoReturn:
        """Pass the error on and exit. One fault fails many ranks, so only the leader reports it."""
        if isinstance(error, ConfigError):
            self.tell_leader(pm.FollowerFailed(str(error), is_config=True))
        else:
            trace = "".join(traceback.format_exception(error)).rstrip()
            self.tell_leader(pm.FollowerFailed(trace, is_config=False))
        self._pipe.flush()
        os._exit(1)

    def _report_step(self, step: Future[StepResult]) -> None:
        if (error := step.exception()) is not None:
            self.fail(error)
        self.tell_leader(pm.Sampled(step.result().tokens))

    def _read(self) -> None:
        try:
            for message in self._pipe:
                match message:
                    case pm.Forward() | pm.Sample():
                        self._steps.put(message)
                    case pm.RankPing():
                        self.tell_leader(pm.RankPong(time.process_time()))
                    case pm.StoreEntry():
                        self.rendezvous.set_local(message)
                    case _:
                        self._on_rank_link_command(message)
        except Exception as error:
            self.fail(error)
        os._exit(1)  # the leader has gone
