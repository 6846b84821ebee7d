"""A rank after the first, which its leader starts: `python -m kvrelay.worker.follower NAME FD`.

The socket FD brings its settings and its work. It ends when the leader does, and not before.
"""

import ctypes
import gc
import signal
import socket
import sys

from kvrelay.common.parallel.follower import Follower
from kvrelay.common.parallel.followers import LEADERS_SIGNALS
from kvrelay.common.parallel.messages import Ready
from kvrelay.process.imports import import_torch
from kvrelay.process.logs import start_logging

_PR_SET_PDEATHSIG = 1


def _follow(follower: Follower) -> None:
    from kvrelay.common.transfer.rank_links import RankLinks
    from kvrelay.worker.rank import build_rank

    setup = follower.setup()
    runner = build_rank(setup, follower.rendezvous)
    links = RankLinks(runner.model, setup.config, setup.link_host, follower.tell_leader)
    gc.freeze()
    ready = Ready(runner.device_id, runner.notices)
    follower.serve(setup.config.shard.rank, ready, runner, links.execute)


def main() -> None:
    if sys.platform == "linux":  # this also reaches a follower that is stopped or hung
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in LEADERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    name, descriptor = sys.argv[1:]
    start_logging(name, quiet=True)
    follower = Follower(socket.socket(fileno=int(descriptor)))
    follower.listen()
    try:
        import_torch()
        _follow(follower)
    except Exception as error:
        follower.fail(error)


if __name__ == "__main__":
    main()
