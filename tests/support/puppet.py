"""A follower with no model, and so no torch. A plan's first token tells it what to do."""

import socket
import sys
from concurrent.futures import Future

from kvrelay.common.engine.step import StepResult
from kvrelay.common.errors import ConfigError
from kvrelay.common.parallel.follower import Follower
from kvrelay.common.parallel.messages import Ready

DISAGREE, CRASH = 1001, 1002


class Echo:
    """A runner that samples the plan's own tokens."""

    num_blocks = bounded_blocks = max_model_len = 8

    def __init__(self, rank=0):
        self._rank = rank

    def forward(self, plan):
        pass

    def sample(self, plan, masks):
        future = Future()
        command = plan.tokens[0] if self._rank == 2 else None
        if command == CRASH:
            future.set_exception(ZeroDivisionError("on purpose"))
        else:
            future.set_result(
                StepResult([0] if command == DISAGREE else [*plan.tokens[:4], *masks])
            )
        return future


if __name__ == "__main__":
    follower = Follower(socket.socket(fileno=int(sys.argv[2])))
    follower.listen()
    config = follower.setup().config
    if config.device == "missing":
        follower.fail(ConfigError("There is no such device."))
    follower.serve(config.shard.rank, Ready(config.device, []), Echo(config.shard.rank), print)
