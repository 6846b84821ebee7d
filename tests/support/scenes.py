"""A simulated cluster with the metrics and status routes attached."""

from fastapi import FastAPI
from fastapi.testclient import TestClient
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.proxy.observe.routes import add_observe_routes
from kvrelay.proxy.observe.usage import Usage
from support.simulation import TICK_S, Simulation


class MonitoredSimulation(Simulation):
    """Its devices take one step a tick, so work takes time and queues can form."""

    def __init__(self, *roles, model_name=None, **options):
        self.cores_used = {"host": 0.0, "proxy": 0.0, "worker": 0.0}  # of the host's two, from now
        self._cpu_s = dict(self.cores_used)
        super().__init__(*roles, **options)
        self.app, self.stopping = FastAPI(), False
        self.monitor = add_observe_routes(
            self.app,
            self.cluster,
            lambda: self.now_s,
            self._usage,
            model_name=model_name,
            stopping=lambda: self.stopping,
        )

    def add(self, role, **options):
        node = super().add(role, **options)
        node.device_paused = True
        stats = node.worker.stats
        node.worker.stats = lambda: replace(stats(), cpu_s=self._cpu_s["worker"])
        return node

    def tick(self):
        for user, cores in self.cores_used.items():
            self._cpu_s[user] += cores * TICK_S
        super().tick()

    def lend_cores(self):
        for node in self.nodes:
            node.handle.hardware = replace(node.handle.hardware, lends_cores=True)

    def play(self, ticks, each_tick=lambda: None, steps=None):
        """`steps` gives a role more than one step a tick."""
        for _ in range(ticks):
            each_tick()
            self.run()
            self.tick()
            self.run()
            for node in list(self.nodes):
                for _ in range((steps or {}).get(node.worker.role, 1)):
                    if node.runner.queue:
                        node.runner.run_one()
                        node.worker.advance()
                        self.run()
            for request in self.requests:
                request.read()

    def submit_many(self, requests, prompt_tokens, max_tokens):
        return [self.submit(self.text(prompt_tokens), max_tokens) for _ in range(requests)]

    def verdict(self):
        return self.monitor.report(2).verdict

    def suggestions(self):
        return " ".join(self.monitor.report(2).suggestions)

    def _usage(self):
        return Usage("here", 2, self._cpu_s["host"], self._cpu_s["proxy"], self._cpu_s["proxy"])


class Scrape:
    """One reading of `/metrics`. Call it for the value of the one series that matches."""

    def __init__(self, sim, prefix="kvrelay_"):
        response = TestClient(sim.app).get("/metrics")
        assert response.headers["content-type"].startswith("text/plain")
        self.families = list(text_string_to_metric_families(response.text))
        self.samples = [sample for family in self.families for sample in family.samples]
        self._prefix = prefix

    def __call__(self, name, **labels):
        (sample,) = self.matching(name, **labels)
        return sample.value

    def matching(self, name, **labels):
        return [
            sample
            for sample in self.samples
            if sample.name == self._prefix + name and labels.items() <= sample.labels.items()
        ]
