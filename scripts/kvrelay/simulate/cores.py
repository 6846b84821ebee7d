"""The cores that a host's CPU workers lend each other, in virtual time."""

from kvrelay.common.engine.cores import Demand
from kvrelay.simulate.device import TimedRunner

_IDLE = Demand()


class VirtualCores:
    """Implements `SharedCores` for one worker. `host` is the list that all of them are in."""

    def __init__(self, host: list["VirtualCores"], count: int, runner: TimedRunner) -> None:
        self.count = count
        self._host, self._runner, self._demand = host, runner, _IDLE
        host.append(self)

    def post(self, demand: Demand) -> None:
        if demand == self._demand:
            return
        self._demand = demand
        demands = [member._demand for member in self._host]
        claimed = sum(each.claimed for each in demands)
        granted = min(1.0, self.count / max(1, claimed))  # beyond the cores, threads take turns
        sharers = sum(each.prefilling and not each.claimed for each in demands)
        spare = max(0, self.count - claimed) / max(1, sharers)
        for member, each in zip(self._host, demands, strict=True):
            member._runner.set_cores(granted * each.claimed or spare, self.count)

    def neighbours(self) -> list[Demand]:
        return [m._demand for m in self._host if m is not self and m._demand != _IDLE]
