"""Two prefill and two decode workers under mixed load, cancels, drafts and random faults.

The full run: `pytest tests/cluster/test_chaos.py --full-chaos -s`.
"""

import contextlib
import itertools
import os
import random
import re
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil
import pytest

from cluster.test_speculation import speculative_config
from support.cluster import Cluster, Command, until
from support.gates import Gates
from support.models.checkpoints import TOKENIZER_SIZE, tiny_checkpoint

FAULTS = ("kill", "freeze", "drain", "role")
CLIENTS = 16
KINDS = (
    {},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9},
    {"temperature": 1, "n": 3, "logprobs": 2},
    {"temperature": 1, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "stop": ["the"]},
    {"temperature": 1, "ignore_eos": False, "structured_outputs": {"regex": "([a-z]+ ){30}"}},
    {"echo": True, "logprobs": 1, "cache_salt": "other"},
)


@dataclass
class Answer:
    """All that a client can see, by choice, but for where chunks were cut."""

    parts: dict = field(default_factory=lambda: defaultdict(list))
    longest_gap_s: float = field(default=0.0, compare=False)


def make_requests(count):
    dice = random.Random(0)

    def text(length):
        return [dice.randrange(4, TOKENIZER_SIZE) for _ in range(length)]

    stems = [text(200) for _ in range(5)]
    return [
        {
            "prompt": dice.choice(stems)[: dice.randrange(200)] + text(dice.randint(1, 200)),
            "max_tokens": dice.choice([1, 2, 20, 60, 120]),
            "seed": 1000 + number,
            **dice.choice(KINDS),
        }
        for number in range(count)
    ]


def read(cluster, request):
    answer, last_s = Answer(), None
    for event in cluster.stream(**request):
        assert "error" not in event, event
        now_s = time.monotonic()
        answer.longest_gap_s, last_s = max(answer.longest_gap_s, now_s - (last_s or now_s)), now_s
        for choice in event["choices"]:
            index, scores = choice["index"], choice["logprobs"] or {"token_logprobs": []}
            answer.parts[index, "text"] += choice["text"]
            answer.parts[index, "tokens"] += choice["token_ids"]
            answer.parts[index, "logprobs"] += scores["token_logprobs"]
            answer.parts[index, "finish"] += filter(None, [choice["finish_reason"]])
    return answer


def speculating(method):
    return ["--speculative-config", speculative_config(method)] if method else []


class Saboteur:
    """The launcher restarts its own workers. This replaces drained ones, and their successors."""

    def __init__(self, cluster, worker_flags, env, stack):
        self._cluster, self._flags, self._env, self._stack = cluster, worker_flags, env, stack
        self._dice = random.Random(1)
        self._ours = {}  # by pid
        self._methods = itertools.cycle(["ngram", None, "draft_model"])  # workers need not agree
        self.noticed_s = defaultdict(list)

    def strike(self, fault):
        cluster = self._cluster
        victim = self._dice.choice(sorted(cluster.workers(), key=lambda w: w["role"]))
        if fault == "role":
            partner = next(w for w in cluster.workers() if w["role"] != victim["role"])
            for worker, role in ((victim, partner["role"]), (partner, victim["role"])):
                route = f"/admin/workers/{worker['id']}/role"
                cluster.http.post(route, json={"role": role}).raise_for_status()
            return
        ours = self._ours.get(victim["pid"])
        signals = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
        gone = f"worker {victim['id']} " + ("has left" if fault == "drain" else "is lost")
        struck_s = time.monotonic()
        os.kill(victim["pid"], signals[fault])
        until(lambda: gone in cluster.command.output, gone)
        self.noticed_s[fault].append(time.monotonic() - struck_s)
        if fault == "freeze" and ours:
            ours.send_signal(signal.SIGCONT)
        elif fault == "drain" or ours:
            self._start(victim["role"])

    def _start(self, role):
        join = ["--role", role, "--join", self._cluster.describe()["join_address"]]
        flags = [*self._flags, *speculating(next(self._methods))]
        command = Command("worker", self._cluster.model, *join, *flags, env=self._env)
        self._stack.callback(command.stop)
        self._ours[command.process.pid] = command.process


def resident_mb(cluster):
    """Of the proxy, and of the largest worker."""
    children = psutil.Process(cluster.command.process.pid).children()
    (proxy,) = [child for child in children if "proxy" in child.cmdline()]
    workers = [psutil.Process(worker["pid"]) for worker in cluster.workers()]
    return proxy.memory_info().rss >> 20, max(w.memory_info().rss for w in workers) >> 20


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "method", ["ngram", *(pytest.param(m, marks=pytest.mark.long) for m in ("draft_model", None))]
)
def test_chaos(tiny_cluster, tmp_path, request, method):
    full = request.config.getoption("--full-chaos")
    requests, rounds = make_requests(2000 if full else 200), 50 if full else 4
    faults = [FAULTS[number % len(FAULTS)] for number in range(rounds)]
    random.Random(2).shuffle(faults)
    with ThreadPoolExecutor(CLIENTS) as clients:
        undisturbed = list(clients.map(lambda r: read(tiny_cluster, r), requests))

    gates, flags = Gates(tmp_path), ["--device", "cpu", "--threads", 1, "--num-blocks", 120]
    shape = ["--prefill", 2, "--decode", 2, *([] if full else ["--worker-timeout", 3])]
    with contextlib.ExitStack() as stack:
        cluster = Cluster(
            tiny_checkpoint("llama"), *shape, *flags, *speculating(method), env=gates.env
        )
        stack.enter_context(cluster)
        clients = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        saboteur, answers, memory = Saboteur(cluster, flags, gates.env, stack), [], []
        begun = threading.Semaphore(0)

        def client(number):
            begun.release()
            if number % 4 == 0:  # one request in five is an extra one, given up part of the way
                extra = cluster.stream(**{**requests[number - 1], "max_tokens": 200})
                for _ in zip(range(number % 7 + 1), extra, strict=False):
                    pass
                extra.close()
            return read(cluster, requests[number])

        share = len(requests) // rounds
        for number, fault in enumerate(faults):
            with gates.slow():
                batch = clients.map(client, range(number * share, (number + 1) * share))
                for _ in range(CLIENTS + 4):
                    begun.acquire()
                saboteur.strike(fault)
            answers += batch
            for _ in range(share - CLIENTS - 4):
                begun.acquire()
            cluster.wait_ready(4)
            cluster.wait_clean()
            memory.append(resident_mb(cluster))
        counters = cluster.describe()["counters"]
        metrics = cluster.http.get("/metrics").text

    print(f"\n{len(answers)} requests; faults: {dict(Counter(faults))}; counters: {counters}")
    for fault, times_s in saboteur.noticed_s.items():
        print(f"{fault}: out of the cluster after at most {max(times_s):.2f} s")
    for fault in FAULTS:
        gaps = [a.longest_gap_s for i, a in enumerate(answers) if faults[i // share] == fault]
        print(f"{fault}: longest gap in a stream {max(gaps):.2f} s")
    print(f"resident MB (proxy, largest worker): {memory[rounds // 5]} early, {memory[-1]} last")
    assert [i for i, answer in enumerate(answers) if answer != undisturbed[i]] == []
    assert len(answers) == len(requests)
    assert counters["failovers"] > 0 and counters["requests_failed"] == 0
    if method:
        drafted, accepted = (
            float(re.search(f"\nvllm:spec_decode_num_{name}_tokens_total.* (.+)", metrics)[1])
            for name in ("draft", "accepted")
        )
        print(f"{accepted:.0f} of {drafted:.0f} draft tokens were accepted")
        assert 0 < accepted < drafted
