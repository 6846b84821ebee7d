"""Builds one rank's runner, in the same way on a leader and on its followers."""

from msgspec.structs import replace

from kvrelay.common.config import Speculation
from kvrelay.common.parallel.messages import Setup
from kvrelay.common.parallel.ranks import join_ranks
from kvrelay.common.parallel.rendezvous import RendezvousStore
from kvrelay.common.runner.build import build_runner, select_device
from kvrelay.common.runner.drafter import DraftRunner, build_drafter, plan_drafter
from kvrelay.common.runner.runner import ModelRunner
from kvrelay.common.transfer.nccl import configure_nccl
from kvrelay.decode_node.graphs import StepGraphs


def build_rank(setup: Setup, rendezvous: RendezvousStore) -> ModelRunner:
    """Returns when all of the worker's ranks have loaded."""
    config, ranks = setup.config, None
    if config.shard.size > 1:
        if config.device != "cpu":
            configure_nccl(setup.link_host)
        select_device(config.device)
        # NCCL's set-up cannot be interrupted, so no rank enters it until all have their devices.
        rendezvous.publish(f"device/{config.shard.rank}", b"")
        for rank in range(config.shard.size):
            rendezvous.look_up(f"device/{rank}")
        ranks = join_ranks(config, setup.devices, rendezvous)
    return build_runner(config, StepGraphs, ranks)


def build_leader(
    setup: Setup, rendezvous: RendezvousStore, speculation: Speculation | None
) -> tuple[ModelRunner, DraftRunner | None]:
    """The first rank's runner, and the draft model's, which only that rank has."""
    if speculation is None or speculation.drafter is None:
        return build_rank(setup, rendezvous), None
    plan = plan_drafter(setup.config, speculation)
    config = replace(setup.config, reserved_bytes=setup.config.reserved_bytes + plan.reserved_bytes)
    runner = build_rank(replace(setup, config=config), rendezvous)
    try:
        return runner, build_drafter(plan, runner, StepGraphs)
    except BaseException:
        runner.close()
        raise
