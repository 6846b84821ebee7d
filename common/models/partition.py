"""The tensor-parallel sizes that a model's declared cuts allow."""

from dataclasses import replace

from kvrelay.common.errors import ConfigError
from kvrelay.common.models.cuts import Axis
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.models.tensors import Linear


def parallel_sizes(spec: ModelSpec) -> list[int]:
    """The sizes that give every rank an equal part, ascending."""
    axes = _split_axes(spec)
    most = min(axis.units for axis in axes if axis.cut == "split")
    return [size for size in range(1, most + 1) if all(axis.divides_among(size) for axis in axes)]


def check_parallel_size(spec: ModelSpec, size: int, flag: str = "--tensor-parallel-size") -> None:
    if size not in (sizes := parallel_sizes(spec)):
        *others, last = (f"{axis.units} {axis.unit_name}" for axis in _split_axes(spec))
        raise ConfigError(
            f"{flag} {size} does not divide this model's {', '.join(others)} and {last}. "
            f"Sizes that do: {', '.join(map(str, sizes))}."
        )


def _split_axes(spec: ModelSpec) -> list[Axis]:
    axes = (
        replace(axis, unit_length=1)
        for layer in dict.fromkeys(spec.layers)
        for matrix in layer.tensors(spec.hidden_size).values()
        if isinstance(matrix, Linear)
        for axis in (*(segment.axis for segment in matrix.outputs), matrix.inputs)
    )
    return list(dict.fromkeys(axis for axis in axes if axis.cut != "whole"))
