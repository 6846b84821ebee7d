"""One rank's ends of its worker's rank links: pair links that each carry some of its heads."""

from collections.abc import Callable

from torch import Tensor

from kvrelay.common.config import RunnerConfig
from kvrelay.common.engine.links import LinkEvent, LinkListening
from kvrelay.common.models.cuts import Axis, Shard
from kvrelay.common.models.partition import parallel_sizes
from kvrelay.common.parallel import messages as pm
from kvrelay.common.runner.interface import BlockStore, HeadStore, PoolStores
from kvrelay.common.transfer.device import Device
from kvrelay.common.transfer.pair_links import LINK_TIMEOUT_S, PairLinks
from kvrelay.common.transfer.plan import possible_heads
from kvrelay.common.transfer.sizes import blocks_per_transfer
from kvrelay.common.transfer.staging import LinkPart, LinkParts


def whole_block_bytes(stores: PoolStores, config: RunnerConfig) -> tuple[int, int]:
    """A paged block's size and a bounded one's, with every head once: the same at any size."""
    pools, shard = config.model.spec.pools, config.shard
    paged_bytes = _whole_bytes(stores, pools.paged.heads, shard)
    if pools.bounded is None or stores.bounded is None:
        return paged_bytes, 0
    return paged_bytes, _whole_bytes(stores.bounded, pools.bounded.heads, shard)


class RankLinks:
    """Takes commands from one thread. Events come from any thread, with a rank link's id."""

    def __init__(
        self,
        stores: PoolStores,
        config: RunnerConfig,
        host: str,
        on_event: Callable[[LinkEvent], None],
        device: Device | None = None,
        timeout_s: float = LINK_TIMEOUT_S,
    ) -> None:
        spec, shard = config.model.spec, config.shard
        pools, sizes = spec.pools, parallel_sizes(spec)
        self._on_event = on_event
        self._paged = _possible_parts(stores, pools.paged.heads, shard, sizes)
        self._bounded: dict[range, LinkPart] = {}
        if pools.bounded and stores.bounded:
            self._bounded = _possible_parts(stores.bounded, pools.bounded.heads, shard, sizes)
        others = [part.store for part in (*self._paged.values(), *self._bounded.values())]
        self._links = PairLinks(
            stores, device or config.device, host, on_event, timeout_s, other_stores=others
        )

    def execute(self, command: pm.RankLinkCommand) -> None:
        match command:
            case pm.OpenRankLink(rank_link, transport, heads, bounded_heads, address):
                parts = LinkParts(
                    self._paged.get(range(*heads)), self._bounded.get(range(*bounded_heads))
                )
                if address is not None:
                    self._links.connect(rank_link, transport, address, parts=parts)
                elif address := self._links.listen(rank_link, transport, parts=parts):
                    self._on_event(LinkListening(rank_link, address))
            case pm.Renew(rank_link):
                self._links.renew(rank_link)
            case pm.Send(rank_link, number, blocks, bounded):
                self._links.send(rank_link, number, blocks, bounded)
            case pm.Receive(rank_link, number, count, destinations, bounded):
                self._links.receive(rank_link, number, count, destinations, bounded)
            case pm.CloseRankLink(rank_link):
                self._links.close(rank_link)

    def shutdown(self) -> None:
        self._links.shutdown()


def _whole_bytes(store: BlockStore, heads: Axis, shard: Shard) -> int:
    return store.block_bytes * heads.units // len(heads.held_units(shard))


def _possible_parts(
    store: HeadStore, heads: Axis, shard: Shard, peer_sizes: list[int]
) -> dict[range, LinkPart]:
    own = heads.held_units(shard)
    max_blocks = blocks_per_transfer(_whole_bytes(store, heads, shard))
    return {
        some: LinkPart(store if some == own else _HeadSubset(store, own, some), max_blocks)
        for some in possible_heads(heads, shard, peer_sizes)
    }


class _HeadSubset:
    """Some of a pool's heads, as a `BlockStore`."""

    def __init__(self, store: HeadStore, own: range, heads: range) -> None:
        """`own` (this rank's heads) and `heads` both index the whole model's."""
        self.block_bytes = store.block_bytes // len(own) * len(heads)
        self._store = store
        self._heads = range(heads.start - own.start, heads.stop - own.start)

    def gather_blocks(self, blocks: Tensor, out: Tensor) -> None:
        self._store.gather_heads(blocks, self._heads, out)

    def scatter_blocks(self, blocks: Tensor, data: Tensor) -> None:
        self._store.scatter_heads(blocks, self._heads, data)
