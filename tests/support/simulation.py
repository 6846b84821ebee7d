"""The real proxy logic and real workers over a fake device, fake links and a seeded network."""

import random
from collections import deque
from functools import partial

from msgspec.structs import replace

from kvrelay.common.config import Budget, ClusterConfig, ModelInfo
from kvrelay.common.engine.bounded import BoundedPool
from kvrelay.common.engine.engine import Engine
from kvrelay.common.engine.pacer import Pacer
from kvrelay.common.engine.pool import BlockPool
from kvrelay.common.engine.scheduler import Scheduler
from kvrelay.common.engine.worker import Worker
from kvrelay.common.models.shapes import SHAPES
from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.codec import Codec
from kvrelay.common.protocol.request import Sampling
from kvrelay.common.protocol.step_times import StepTimes
from kvrelay.decode_node.inbound import Inbound
from kvrelay.prefill_node.outbound import Outbound
from kvrelay.proxy.backend import Prompt, Rejected, Unavailable
from kvrelay.proxy.cluster.cluster import Cluster, Observer
from support.fake_device import BLOCK, VOCAB, Crash, FakeLinks, FakeRunner, undisturbed
from support.fake_grammars import FakeGrammars
from support.models.specs import reshaped

TICK_S = 0.2
TWO_OF_EACH = ("prefill", "prefill", "decode", "decode")
STEP_TIMES = StepTimes(tokens=(1, 101), layers_s=(0.011, 0.111))  # 10 ms, and 1 ms for each token
MODEL = ModelInfo(
    name="fake",
    spec=reshaped(vocab_size=VOCAB, max_positions=1 << 20),
    weights_dir=None, tokenizer_dir="", token_limit=VOCAB, eos_token_ids=(), sampling_defaults={},
    fingerprint="fake", tokenizer_digest="fake",
)  # fmt: skip


def windowed_model(window):
    return replace(MODEL, spec=reshaped(MODEL.spec, window=window))


def recurrent_model():
    return replace(MODEL, spec=replace(SHAPES["shape:tiny-recurrent"], max_positions=1 << 20))


class Node:
    """A worker process."""

    def __init__(
        self, sim, role, blocks=64, caching=True, policy="fcfs", identity=None, gpu="cpu",
        step_times=None, cores=None, bounded_blocks=64, drafts=None, **budget,
    ):  # fmt: skip
        self.inbox, self.outbox, self.events = deque(), deque(), deque()
        self.frozen = self.device_paused = self.links_paused = self.exited = False
        self.refusal = None
        bounded_blocks = bounded_blocks if sim.retention else 0
        self.runner = FakeRunner(blocks, sim.poison, sim.retention, bounded_blocks)
        bounded = sim.retention and BoundedPool(bounded_blocks, sim.retention, BLOCK)
        self.links = FakeLinks(sim.wires, self.runner, self.events)
        self._sim = sim
        budget = Budget(
            **{"max_num_seqs": 8, "max_num_batched_tokens": 16, "target_gap_s": 0.0} | budget
        )
        pacer = Pacer(lambda: sim.now_s, cores, step_times)
        speculator, self.draft_runner = (
            drafts.build(pacer, sim.retention) if drafts else (None, None)
        )
        self.scheduler = Scheduler(
            BlockPool(blocks),
            BLOCK,
            budget,
            budget.max_running,
            caching,
            pacer,
            bounded,
            speculator,
        )
        self.grammars = FakeGrammars(lambda: sim.now_s)
        engine = Engine(
            self.scheduler,
            self.runner,
            self.grammars,
            policy == "priority",
            self.outbox.append,
            lambda: None,
        )
        self.worker = Worker(
            engine,
            self.links,
            [Outbound(engine, self.links), Inbound(engine, self.links)],
            dict.fromkeys(("prefill", "decode", "colocated"), budget),
            role,
            m.Identity(
                **{"model": "fake", "dtype": "float32", "block_size": BLOCK, "kv_layout": "fake"}
                | {"token_limit": VOCAB, "eos_token_ids": (), "kernels": "fake", "compile": False}
                | {"deterministic": True, "quantization": "none", "kv_cache_dtype": "auto"}
                | dict.fromkeys(("weights_dtype", "arithmetic", "kv_dtype"), "float32")
                | {"tokenizer": "fake", "scheduling_policy": policy, **(identity or {})}
            ),
            m.Hardware(
                host="here", pid=0, device="cpu", device_id=gpu, processor="fake", threads=1,
                blocks_total=blocks, block_bytes=100, max_model_len=blocks * BLOCK,
                bounded_blocks_total=bounded_blocks, bounded_block_bytes=1000 * bool(bounded),
            ),
        )  # fmt: skip
        self.join()

    @property
    def stats(self):
        return self.worker.stats()

    @property
    def handle(self):
        return self._sim.cluster.workers.by_peer[self.peer]

    def join(self):
        self.peer = self._sim.random.randbytes(8)
        self.inbox.clear()
        self.outbox.clear()
        self.worker.join()

    def drain(self):
        self.worker.engine.send(m.Draining())

    def kill(self):
        self._sim.nodes.remove(self)

    def actions(self):
        if self.outbox:
            yield self._to_proxy
        if self.frozen:
            return
        if self.inbox:
            yield partial(self._then_advance, self._from_proxy)
        if self.events:
            yield partial(self._then_advance, lambda: self.worker.link_event(self.events.popleft()))
        assert not (self.runner.queue and self.draft_runner and self.draft_runner.queue)
        for runner in (self.runner, self.draft_runner):
            if runner and runner.queue and not self.device_paused:
                yield partial(self._then_advance, runner.run_one)
        for threads in (self.grammars.compilers, self.grammars.maskers):
            if threads.calls and not threads.paused:
                yield partial(self._then_advance, threads.run_one)
        for link in [] if self.links_paused else self.links.movable():
            yield partial(self.links.move, link)

    def _to_proxy(self):
        codec = self._sim.codec
        message = codec.for_proxy(codec.encode(self.outbox.popleft()))
        if not self._sim.loses(message):
            self._sim.cluster.receive(self.peer, message)

    def _from_proxy(self):
        message = self._sim.codec.for_worker(self.inbox.popleft())
        if self._sim.loses(message):
            return
        if isinstance(message, m.Rejoin):
            self.join()
        elif isinstance(message, m.Refused):
            self.refusal = message.reason
        else:
            self.worker.handle(message)

    def _then_advance(self, action):
        try:
            action()
        except Crash:
            self.kill()
            return
        self.worker.advance()
        if self.worker.dismissed and self.worker.idle:
            self.exited = True
            self.kill()


class Request:
    """A client that reads whenever it is asked for its answer."""

    def __init__(self, generation, prompts, retention):
        self.retention = retention
        self.generation = generation
        self.prompts, self.prompt = prompts, prompts[0]
        self.report = generation.reports[0]
        self.outputs = [[] for _ in range(len(prompts) * self.prompt.n)]
        self.finishes = [None] * len(self.outputs)
        self.error = None
        self.done = False

    def read(self):
        try:
            while not self.done and (deltas := self.generation.take()) is not None:
                for delta in deltas:
                    self.outputs[delta.index] += delta.tokens
                    self.finishes[delta.index] = delta.finish
                if not deltas:
                    self.hang_up()
        except (Rejected, Unavailable) as error:
            self.error = error
            self.hang_up()
        return self

    def hang_up(self):
        self.done = True
        self.generation.close()

    def assert_same(self):
        assert self.read().done and self.error is None
        assert self.outputs == [
            undisturbed(p, n, self.retention) for p in self.prompts for n in range(p.n)
        ]


class Simulation:
    def __init__(self, *roles, seed=0, poison=None, node=None, model=MODEL, **config):
        self.retention = model.spec.pools.retention
        self.random = random.Random(seed)
        self.poison = poison  # the sampling seed that crashes a worker
        self.loses = lambda message: False  # whether the network drops it
        self.codec = Codec()
        self.now_s = 0.0
        self.wires, self.nodes, self.requests = {}, [], []
        self._deferred = deque()
        self._node_options = node or {}
        self._config = ClusterConfig(model=model, **config)
        self.restart_proxy()
        for role in roles:
            self.add(role)
        self.run()

    def restart_proxy(self):
        self._deferred.clear()
        self.cluster = Cluster(
            self._config, self._post, lambda: self.now_s, self._deferred.append, Observer()
        )
        for node in self.nodes:
            node.join()

    def add(self, role, **options):
        self.nodes.append(Node(self, role, **{**self._node_options, **options}))
        return self.nodes[-1]

    def text(self, length):
        return [self.random.randrange(VOCAB) for _ in range(length)]

    def submit(self, tokens, *arguments, **options):
        return self.submit_batch([tokens], *arguments, **options)

    def submit_batch(self, texts, max_tokens=6, n=1, priority=0, salt=None, **options):
        sampling = Sampling(max_tokens=max_tokens, **options)
        prompts = [Prompt(tokens, sampling, n, priority, salt) for tokens in texts]
        self.requests.append(
            Request(self.cluster.dispatcher.submit(prompts), prompts, self.retention)
        )
        return self.requests[-1]

    def ask(self, tokens, *arguments, **options):
        """Submit, run to the end, and check the answer."""
        request = self.submit(tokens, *arguments, **options)
        self.run()
        request.assert_same()
        return request

    def step(self):
        """Do one of the things that could happen next, if there is any."""
        actions = [action for node in self.nodes for action in node.actions()]
        if self._deferred:
            actions.append(lambda: self._deferred.popleft()())
        if actions:
            self.random.choice(actions)()
        return bool(actions)

    def run(self, until=None):
        """Without time passing, so that nothing here can be rescued by a timeout."""
        for _ in range(2_000_000):
            if until is not None and until():
                return
            if not self.step():
                assert until is None, "it came to rest first"
                return
        raise AssertionError("it never came to rest")

    def reach(self, phase):
        """Run until the one attempt is in a phase, and give its workers."""
        attempts = self.cluster.dispatcher.attempts
        self.run(until=lambda: [attempt.phase for attempt in attempts.values()] == [phase])
        (route,) = [attempt.route for attempt in attempts.values()]
        node_of = {node.handle: node for node in self.nodes}
        return {"prefill": node_of[route.prefiller], "decode": node_of[route.decoder]}

    def step_devices(self):
        """Deliver everything, then end one step on each device. The devices stay paused."""
        for node in self.nodes:
            node.device_paused = True
        self.run()
        for node in self.nodes:
            if node.runner.queue:
                node.runner.run_one()
                node.worker.advance()
        self.run()

    def tick(self):
        self.now_s += TICK_S
        for node in self.nodes:
            if not node.frozen:
                node.worker.engine.send(m.Heartbeat(node.stats))
        self.cluster.tick(TICK_S)

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.tick()
            self.run()

    def assert_clean(self):
        self.run()
        assert all(request.read().done for request in self.requests)
        dispatcher = self.cluster.dispatcher
        assert (dispatcher.attempts, dispatcher.admitted, dispatcher.queued) == ({}, 0, 0)
        assert not dispatcher.unfinished and not dispatcher.answers_begun
        for node in self.nodes:
            stats, handle = node.stats, node.handle
            assert node.worker.idle
            assert (stats.running, stats.waiting, stats.blocks_held) == (0, 0, 0)
            if node.draft_runner:
                assert node.scheduler.speculator.drafter.cache.pool.held == 0
            assert len(handle.cache) == stats.blocks_cached
            if cache := handle.bounded_cache:
                assert (stats.bounded_blocks_held, cache.pending) == (0, {})
                assert len(cache.keys) == stats.bounded_blocks_cached
            assert not (handle.jobs or handle.pending_keys or handle.loads)
            assert (handle.prefill_tokens, handle.sequences, handle.context_tokens) == (0, 0, 0)
            assert set(node.links.open) == {link.id for link in self.cluster.links.of(handle)}

    def _post(self, peer, message):
        node = next((node for node in self.nodes if node.peer == peer), None)
        if node is not None:
            node.inbox.append(self.codec.encode(message))
        return node is not None
