"""Frames are read only when they are whole messages of this protocol version."""

from typing import Annotated, Literal, Optional

import msgspec
import pytest
from msgspec import Meta, Struct, defstruct

from kvrelay.common.protocol import codec as codec_module
from kvrelay.common.protocol import messages as m
from kvrelay.common.protocol.codec import Codec, Malformed
from kvrelay.common.protocol.request import Job, Sampling, Token
from kvrelay.common.protocol.schema import schema_digest

SERVE = m.Serve(Job(id=1, prompt=[5, 6], sampling=Sampling(max_tokens=3, temperature=1)))
TOKENS = m.Tokens([Token(1, 0, 0, 7)])


def read_edited(message, edit):
    codec = Codec()
    header = codec.encode(message).removesuffix(msgspec.msgpack.encode(message))
    fields = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
    edit(fields)
    read = codec.for_worker if isinstance(message, m.ToWorker) else codec.for_proxy
    return read(header + msgspec.msgpack.encode(fields))


@pytest.mark.parametrize("message", [SERVE, TOKENS])
def test_a_whole_message_is_read(message):
    assert read_edited(message, lambda fields: None) == message


@pytest.mark.parametrize(
    ("message", "edit", "reason"),
    [
        (SERVE, lambda f: f["job"]["sampling"].pop("seed"), "job.sampling lacks the field `seed`"),
        (SERVE, lambda f: f["job"]["sampling"].update(top_a=1), "unknown field `top_a`"),
        (SERVE, lambda f: f["job"].pop("prompt"), "field `prompt`"),
        (SERVE, lambda f: f.update(urgent=True), "Serve has the unknown field `urgent`"),
        (m.Heartbeat(m.Stats()), lambda f: f["stats"].pop("steps"), "lacks the field `steps`"),
        (TOKENS, lambda f: f["tokens"][0].pop(), r"tokens\[0\] has 5 fields, not 6"),
        (TOKENS, lambda f: f["tokens"][0].append(0), r"tokens\[0\] has 7 fields, not 6"),
    ],
)
def test_a_missing_or_unknown_field_is_named(message, edit, reason):
    with pytest.raises(Malformed, match=reason):
        read_edited(message, edit)


def test_version_1_can_be_refused_and_can_refuse():
    refusal = b"\x01\x82\xa4type\xa7Refused\xa6reason\xa2no"
    codec = Codec()
    assert codec.encode(m.Refused("no")) == refusal
    assert codec.for_worker(refusal) == m.Refused("no")
    assert codec.encode(m.Draining())[0] != 1
    with pytest.raises(Malformed, match="protocol differs: the worker speaks version 1, the proxy"):
        codec.for_proxy(b"\x01" + msgspec.msgpack.encode(m.Draining()))


def test_a_new_message_is_a_new_version_in_both_directions(monkeypatch):
    ours = Codec()
    monkeypatch.setattr(codec_module, "ToProxy", m.ToProxy | defstruct("New", [], tag=True))
    theirs = Codec()
    with pytest.raises(Malformed, match="protocol differs: the worker"):
        ours.for_proxy(theirs.encode(m.Draining()))
    with pytest.raises(Malformed, match="protocol differs: the proxy"):
        ours.for_worker(theirs.encode(m.Dismiss()))
    assert ours.for_worker(theirs.encode(m.Refused("no"))) == m.Refused("no")


def test_versions_that_differ_in_their_last_byte_alone_are_told_apart(monkeypatch):
    monkeypatch.setattr(codec_module, "schema_digest", lambda *types: bytes(32))
    ours = Codec()
    monkeypatch.setattr(codec_module, "schema_digest", lambda *types: bytes(7) + b"\x01" * 25)
    with pytest.raises(Malformed, match="protocol differs"):
        ours.for_proxy(Codec().encode(m.Draining()))


def test_every_change_of_form_changes_the_digest():
    kinds = [
        *(int, float, int | None, list[int], tuple[int], tuple[int, ...], dict[int, int]),
        *(Literal["a"], Literal["a", "b"], Annotated[int, Meta(ge=0)], Annotated[int, Meta(ge=1)]),
    ]
    inner = [defstruct("Inner", [("x", kind)]) for kind in kinds]
    inner += [defstruct("Inner", [(name, int) for name in names]) for names in ("y", "xy", "yx")]
    inner += [defstruct("Inner", [("x", int)], array_like=True)]
    inner += [defstruct(name, [("x", int)], tag=True) for name in ("Inner", "Other")]
    digests = {schema_digest(defstruct("Outer", [("inner", list[one])])) for one in inner}
    assert len(digests) == len(inner)


def test_nothing_else_changes_the_digest():
    class Plain(Struct, tag="T"):
        kind: Literal["a", "b"]
        count: Annotated[int, Meta(ge=0)] | None

    class Described(Struct, tag="T", frozen=True, kw_only=True):
        """A docstring."""

        kind: Literal["b", "a"] = "a"
        count: Optional[Annotated[int, Meta(ge=0, description="Words.")]] = None  # noqa: UP045

    assert schema_digest(Plain) == schema_digest(Described)
    assert schema_digest(Plain).hex().startswith("cfacd3718e961dab")  # with any Python and msgspec


def test_batches_keep_the_order_and_leave_refusals_and_large_frames_alone():
    codec = Codec()
    small, refusal = [codec.encode(m.Cancel(job)) for job in range(6)], codec.encode(m.Refused(""))
    large = codec.encode(m.LinkDown(1, "x" * (1 << 20)))
    frames = [*small[:3], refusal, small[3], large, *small[4:]]
    batches = [codec.split(batch) for batch in codec.join(frames)]
    assert batches == [small[:3], [refusal], [small[3]], [large], small[4:]]
    assert refusal in codec.join(frames)


def test_a_batch_that_is_cut_short_or_nested_is_malformed():
    codec = Codec()
    (batch,) = codec.join([codec.encode(m.Draining())] * 2)
    with pytest.raises(Malformed, match="a batch of messages is malformed"):
        codec.split(batch[:-1])
    with pytest.raises(Malformed):
        codec.for_proxy(batch)
