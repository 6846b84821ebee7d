"""Finds the scheme of each of a model's matrices, from its files or else from its config."""

from collections.abc import Callable

from kvrelay.common.checkpoint.files import StoredTensors
from kvrelay.common.checkpoint.formats import StoredFormat
from kvrelay.common.checkpoint.formats.mixed import AnyScheme, Mixed, arrange
from kvrelay.common.checkpoint.formats.plain import Plain
from kvrelay.common.checkpoint.formats.recipe import Recipe
from kvrelay.common.checkpoint.formats.scheme import QUANTIZED_KINDS
from kvrelay.common.checkpoint.matching import EMBEDDING, module_spellings
from kvrelay.common.models.spec import ModelSpec
from kvrelay.common.models.tensors import Fused


def format_by_config(spec: ModelSpec, recipe: Recipe) -> StoredFormat:
    """For dummy weights, and for sizes before the weights are downloaded."""

    def choose(fused: Fused) -> AnyScheme | None:
        experts = fused.shape[0] if len(fused.shape) == 3 else 1
        names = {part.name for part in fused.slices[: len(fused.slices) // experts]}
        schemes = {recipe.scheme_of(module_spellings(spec, name)) for name in names}
        # A tied head is stored as the embedding, which a config's rules for matrices leave out.
        return schemes.pop() if len(schemes) == 1 and EMBEDDING not in names else None

    return _arrange(spec, recipe, choose)


def format_by_files(spec: ModelSpec, recipe: Recipe, stored: StoredTensors) -> StoredFormat:
    """stored: tensors that have passed `check_tensors`."""
    reader = Mixed(recipe.schemes)

    def choose(fused: Fused) -> AnyScheme | None:
        found = {reader.stored_scheme(part, stored) for part in fused.slices}
        scheme = next((one for one in recipe.schemes if found == {one}), None)
        return scheme and scheme.as_stored(fused, stored)

    return _arrange(spec, recipe, choose)


def _arrange(
    spec: ModelSpec, recipe: Recipe, choose: Callable[[Fused], AnyScheme | None]
) -> StoredFormat:
    if not recipe.schemes:
        return Plain()
    matrices = (fused for fused in spec.held_tensors() if fused.kind in QUANTIZED_KINDS)
    return arrange(recipe.schemes, ((fused, choose(fused)) for fused in matrices))
