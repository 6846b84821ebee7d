"""A simulated cluster with the metrics and status routes attached."""

from fastapi import FastAPI

from kvrelay.proxy.observe.routes import add_observe_routes
from support.simulation import Simulation


class MonitoredSimulation(Simulation):
    """Its devices take one step a tick, so work takes time and queues can form."""

    def __init__(self, *roles, **options):
        super().__init__(*roles, **options)
        self.app = FastAPI()
        add_observe_routes(self.app, self.cluster, lambda: self.now_s)
        self.monitor = self.cluster.dispatcher.meter

    def add(self, role, **options):
        node = super().add(role, **options)
        node.device_paused = True
        return node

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
