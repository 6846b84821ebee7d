"""One rank's ends of its worker's rank links: pair links that each carry some of its KV heads."""

from collections.abc import Callable, Iterable

from torch import Tensor

from kvrelay.common.config import RunnerConfig
from kvrelay.common.engine.links import LinkEvent, LinkListening
from kvrelay.common.models.cuts import Shard
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.parallel import messages as pm
from kvrelay.common.runner.interface import BlockStore, HeadStore
from kvrelay.common.transfer.device import Device
from kvrelay.common.transfer.pair_links import LINK_TIMEOUT_S, PairLinks, link_reserve_bytes
from kvrelay.common.transfer.plan import heads_by_rank_link, possible_heads
from kvrelay.common.transfer.staging import blocks_per_transfer


def worker_link_reserve_bytes(spec: ModelSpec, size: int, peer_sizes: Iterable[int]) -> int:
    """The most device memory that a worker link with any of those peers takes on one rank."""
    heads = spec.kv_heads
    return max(
        sum(link_reserve_bytes(len(carried) / heads.units) for carried in layout)
        for peer_size in peer_sizes
        for rank in range(size)
        for layout in heads_by_rank_link(heads, Shard(rank, size), peer_size)
    )


def whole_block_bytes(store: BlockStore, config: RunnerConfig) -> int:
    """A block's size with every KV head once, which is the same at any tensor-parallel size."""
    heads = config.model.spec.kv_heads
    return store.block_bytes * heads.units // len(heads.held_units(config.shard))


class RankLinks:
    """Takes commands from one thread. Events come from any thread, with a rank link's id."""

    def __init__(
        self,
        store: HeadStore,
        config: RunnerConfig,
        host: str,
        on_event: Callable[[LinkEvent], None],
        device: Device | None = None,
        timeout_s: float = LINK_TIMEOUT_S,
    ) -> None:
        spec = config.model.spec
        own = spec.kv_heads.held_units(config.shard)
        self.block_bytes = whole_block_bytes(store, config)
        self.max_blocks = blocks_per_transfer(self.block_bytes)
        self._on_event = on_event
        self._parts: dict[range, BlockStore] = {
            heads: store if heads == own else _HeadSubset(store, own, heads)
            for heads in possible_heads(spec, config.shard)
        }
        self._links = PairLinks(
            store,
            device or config.device,
            host,
            on_event,
            timeout_s,
            max_blocks=self.max_blocks,
            parts=self._parts.values(),
        )

    def execute(self, command: pm.RankLinkCommand) -> None:
        match command:
            case pm.OpenRankLink(rank_link, transport, heads, address):
                part = self._parts[range(*heads)]
                if address is not None:
                    self._links.connect(rank_link, transport, address, part=part)
                elif address := self._links.listen(rank_link, transport, part=part):
                    self._on_event(LinkListening(rank_link, address))
            case pm.Renew(rank_link):
                self._links.renew(rank_link)
            case pm.Send(rank_link, number, blocks):
                self._links.send(rank_link, number, blocks)
            case pm.Receive(rank_link, number, count, destinations):
                self._links.receive(rank_link, number, count, destinations)
            case pm.CloseRankLink(rank_link):
                self._links.close(rank_link)

    def shutdown(self) -> None:
        self._links.shutdown()


class _HeadSubset:
    """Some of a pool's heads, as a `BlockStore`."""

    def __init__(self, store: HeadStore, own: range, heads: range) -> None:
        """`own` (this rank's heads) and `heads` both index the whole model's KV heads."""
        self.block_bytes = store.block_bytes // len(own) * len(heads)
        self._store = store
        self._heads = range(heads.start - own.start, heads.stop - own.start)

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        self._store.gather_heads(blocks, self._heads, out)

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        self._store.scatter_heads(blocks, self._heads, data)
