"""The messages between a worker's leader (rank 0) and its followers."""

from msgspec import Struct

from kvrelay.common.config import RunnerConfig, Transport
from kvrelay.common.engine.links import LinkEvent
from kvrelay.common.engine.step import StepPlan


class RankMessage(Struct, tag=True, frozen=True):
    pass


class StoreEntry(RankMessage, frozen=True):
    """An entry of the rendezvous store. The leader relays a follower's entries to the others."""

    key: str
    value: bytes


class RankPing(RankMessage, frozen=True):
    pass


class RankPong(RankMessage, frozen=True):
    cpu_s: float


class Forward(RankMessage, frozen=True):
    plan: StepPlan


class Sample(RankMessage, frozen=True):
    """Sample the step of the last `Forward`."""

    masks: dict[int, bytes]


class Sampled(RankMessage, frozen=True):
    """The oldest unfinished step has ended."""

    tokens: list[int]


class FollowerFailed(RankMessage, frozen=True):
    """The error with which a follower is about to exit."""

    reason: str
    is_config: bool


class OpenRankLink(RankMessage, frozen=True):
    rank_link: int
    transport: Transport
    heads: tuple[int, int]  # start and stop, among the whole model's KV heads
    bounded_heads: tuple[int, int]  # the same for the bounded pool. One of the two may be empty
    address: str | None  # None: listen


class Renew(RankMessage, frozen=True):
    """Restart the deadline of a rank link that is waiting for its turn to open."""

    rank_link: int


class Send(RankMessage, frozen=True):
    rank_link: int
    number: int
    blocks: list[int]
    bounded: bool = False


class Receive(RankMessage, frozen=True):
    rank_link: int
    number: int
    count: int
    blocks: list[int] | None
    bounded: bool = False


class CloseRankLink(RankMessage, frozen=True):
    rank_link: int


RankLinkCommand = OpenRankLink | Renew | Send | Receive | CloseRankLink
ToFollower = StoreEntry | RankPing | Forward | Sample | RankLinkCommand
ToLeader = StoreEntry | RankPong | Sampled | FollowerFailed | LinkEvent


class Setup(Struct, frozen=True):
    """What a rank is built from. A follower reads its own from the rendezvous store."""

    config: RunnerConfig
    devices: tuple[str, ...]  # of all ranks
    link_host: str


class Ready(Struct, frozen=True):
    """What a follower puts in the rendezvous store once it can run steps."""

    device_id: str
    notices: list[str]
