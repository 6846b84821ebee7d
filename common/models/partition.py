"""How tensor parallelism cuts a model: which heads, MLP columns and tokens each rank holds."""

from msgspec.structs import replace

from kvrelay.common.config import ConfigError, ModelSpec, Shard


def parallel_sizes(spec: ModelSpec) -> list[int]:
    """The sizes that give every rank an equal part, ascending."""
    divided = [spec.num_heads]
    if spec.expert_layers < spec.num_layers:
        divided.append(spec.intermediate_size)
    if spec.experts:
        divided.append(spec.experts.width)
    return [
        size
        for size in range(1, spec.num_heads + 1)
        if not any(count % size for count in divided)
        and (spec.num_kv_heads % size == 0 or size % spec.num_kv_heads == 0)
    ]


def check_parallel_size(spec: ModelSpec, size: int, flag: str = "--tensor-parallel-size") -> None:
    if size not in (sizes := parallel_sizes(spec)):
        raise ConfigError(
            f"{flag} {size} does not divide this model's {spec.num_heads} heads, "
            f"{spec.num_kv_heads} KV heads and MLP. Sizes that do: {', '.join(map(str, sizes))}."
        )


def part(count: int, shard: Shard) -> range:
    """A rank's run of query heads or MLP columns. Every expert is cut like a plain MLP."""
    each = count // shard.size
    return range(shard.rank * each, (shard.rank + 1) * each)


def kv_heads(count: int, shard: Shard) -> range:
    """Where ranks outnumber the KV heads, neighbours hold copies of the same one."""
    first = shard.rank * count // shard.size
    return range(first, first + max(1, count // shard.size))


def vocabulary(spec: ModelSpec, shard: Shard) -> range:
    """A rank's rows of the embedding and the head. Those past the vocabulary's end are zeros."""
    each = -(-spec.vocab_size // shard.size)
    return range(shard.rank * each, (shard.rank + 1) * each)


def rank_spec(spec: ModelSpec, size: int) -> ModelSpec:
    """The shape of one rank's layers. `vocab_size` stays whole: see `vocabulary`."""
    experts = spec.experts
    return replace(
        spec,
        num_heads=spec.num_heads // size,
        num_kv_heads=max(1, spec.num_kv_heads // size),
        intermediate_size=spec.intermediate_size // size,
        experts=experts and replace(experts, width=experts.width // size),
    )
