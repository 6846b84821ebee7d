"""What a worker's loop does with a frame that it cannot read."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from kvrelay.common.engine.loop import WorkerLoop
from kvrelay.common.errors import ConfigError
from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.codec import Codec
from kvrelay.common.protocol.endpoint import Endpoint
from support.simulation import Simulation


def test_a_member_joins_again_and_a_newcomer_gives_up():
    codec, worker = Codec(), Simulation().add("colocated").worker
    with (
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as proxy,
        ThreadPoolExecutor() as pool,
    ):
        proxy.linger, proxy.rcvtimeo = 0, 60_000
        port = proxy.bind_to_random_port("tcp://127.0.0.1")
        loop = WorkerLoop(Endpoint.parse(f"127.0.0.1:{port}", None), None, step_timeout_s=60)
        worker.engine.send = loop.send
        running = pool.submit(loop.run, worker)

        def next_hello():
            while True:
                peer, frame = proxy.recv_multipart()
                for message in map(codec.for_proxy, codec.split(frame)):
                    if isinstance(message, m.Hello):
                        return peer, message

        peer, _ = next_hello()
        proxy.send_multipart([peer, codec.encode(m.Welcome(60))])
        proxy.send_multipart([peer, codec.encode(m.Cancel(1)).replace(b"choice", b"chosen")])
        peer, hello = next_hello()
        assert hello.stats.malformed_messages == 1
        proxy.send_multipart([peer, b"\x03a welcome in a later form"])
        with pytest.raises(ConfigError, match="protocol differs: the proxy speaks version 3"):
            running.result(60)
        loop._close(linger_ms=0)
