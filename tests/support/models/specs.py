"""Variations on a model's spec."""

from msgspec.structs import replace

from kvrelay.common.models.shapes import SHAPES


def reshaped(spec=SHAPES["shape:tiny"], num_layers=None, **changes):
    """A change goes to the field of that name: the spec's, or every layer's, mixer's or MLP's."""
    unused = set(changes)

    def change(struct, **parts):
        own = {name: changes[name] for name in struct.__struct_fields__ if name in changes}
        unused.difference_update(own)
        return replace(struct, **parts | own)

    layers = spec.layers if num_layers is None else spec.layers[:1] * num_layers
    layers = [change(layer, mixer=change(layer.mixer), mlp=change(layer.mlp)) for layer in layers]
    spec = change(spec, layers=tuple(layers))
    assert not unused
    return spec
