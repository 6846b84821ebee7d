"""What a leader and its followers say to one another."""

from msgspec import Struct

from kvrelay.common.config import RunnerConfig, Transport
from kvrelay.common.engine.links import LinkEvent
from kvrelay.common.engine.step import StepPlan


class Message(Struct, tag=True, frozen=True):
    pass


class Entry(Message, frozen=True):
    """A note for the board. The leader passes a follower's on to the others."""

    key: str
    value: bytes


class Ping(Message, frozen=True):
    pass


class Pong(Message, frozen=True):
    cpu_s: float


class Forward(Message, frozen=True):
    plan: StepPlan


class Sample(Message, frozen=True):
    """Of the last plan."""

    masks: dict[int, bytes]


class Sampled(Message, frozen=True):
    """The oldest unfinished step has ended."""

    tokens: list[int]


class Failed(Message, frozen=True):
    """A follower's last words."""

    reason: str
    is_config: bool


class OpenRankLink(Message, frozen=True):
    rank_link: int
    transport: Transport
    heads: tuple[int, int]  # the first, and the one after the last, among the model's
    address: str | None  # None: listen


class Renew(Message, frozen=True):
    """A strand that waits for its turn to open gets a new deadline."""

    rank_link: int


class Send(Message, frozen=True):
    rank_link: int
    number: int
    blocks: list[int]


class Receive(Message, frozen=True):
    rank_link: int
    number: int
    count: int
    blocks: list[int] | None


class CloseRankLink(Message, frozen=True):
    rank_link: int


RankLinkCommand = OpenRankLink | Renew | Send | Receive | CloseRankLink
ToFollower = Entry | Ping | Forward | Sample | RankLinkCommand
ToLeader = Entry | Pong | Sampled | Failed | LinkEvent


class Setup(Struct, frozen=True):
    """What a rank is built from. A follower finds its own on the board."""

    config: RunnerConfig
    devices: tuple[str, ...]  # of all ranks
    link_host: str


class Ready(Struct, frozen=True):
    """A follower's note on the board once it can run steps."""

    device_id: str
    notices: list[str]
