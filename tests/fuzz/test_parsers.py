"""The fuzz targets under Hypothesis, and the inputs that have ever broken one."""

import dataclasses

import msgpack
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mobistream import Reason
from mobistream.discovery.messages import AS_ENDPOINT
from mobistream.ids import Contact, id_of, parse_id
from mobistream.protocol import frames as f
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import HEADER
from tests.fuzz import frames
from tests.fuzz.targets import TARGETS

repeatable = settings(
    derandomize=True, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)

ids = st.binary(min_size=32, max_size=32).map(id_of)
small = st.integers(0, frames.WRAP)
checkpoints = st.builds(f.Checkpoint, st.integers(0, 3), small, small)
standings = st.builds(
    dataclasses.replace,
    st.just(frames.START),
    number=st.integers(1, 9),
    acked=checkpoints,
    received=small,
    stopped_at=st.none() | small,
)
stream_frames = st.one_of(
    st.binary(min_size=1, max_size=3),
    st.sampled_from([f.Ping(), f.Pong(), f.Eof(), f.Closed(), frames.WHERE]),
    *(st.builds(kind, small) for kind in (f.Credit, f.Reply, f.Stop)),
    st.builds(f.Request, checkpoints),
    st.builds(f.Abort, st.sampled_from(Reason), st.text(max_size=5), small),
    st.builds(dataclasses.replace, st.just(frames.RESUME), standing=standings),
)
values = st.recursive(
    st.none() | st.integers(-1, 2**64 - 1) | st.floats() | st.text() | st.binary() | ids,
    st.lists,
    max_leaves=8,
)


@st.composite
def damaged(draw, seeds):
    data = bytearray(draw(st.sampled_from(seeds)))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        patch = draw(st.binary(max_size=2) | st.text(max_size=2).map(str.encode))
        data[at : at + draw(st.just(len(patch)) | st.integers(0, 3))] = patch
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused_with_the_documented_error(name):
    target = TARGETS[name]
    for seed in target.seeds:
        target.check(seed)
    repeatable(given(damaged(target.seeds))(lambda data: target.check(data)))()


def test_the_seeds_hold_every_kind_of_frame():
    for codec, seeds in (f.STREAM, frames.CONVERSATIONS), (AS_ENDPOINT, [frames.MESSAGES]):
        kinds = {type(frame) for seed in seeds for frame in [codec.hello, *seed]}
        assert kinds == {bytes, *codec.messages.values()}


@repeatable
@given(st.sampled_from([f.STREAM, AS_ENDPOINT]), st.integers(1, 16), st.lists(values, max_size=5))
def test_any_msgpack_in_any_frame_is_read_or_refused(codec, kind, fields):
    body = msgpack.packb(fields)
    frame = HEADER.pack(kind << 24 | len(body)) + body
    frames.check_frames(codec, codec.encode([codec.hello]) + frame)


@repeatable
@given(st.lists(stream_frames, max_size=12))
def test_a_session_keeps_its_bounds_under_any_order_of_frames(sent):
    frames.check_session(f.STREAM.encode([f.STREAM.hello, frames.OPEN, *sent]))


@repeatable
@given(ids, st.ip_addresses().map(str), st.integers(1, 65535))
def test_a_contact_reads_back_as_it_was_written(id, host, port):
    contact = Contact(id, Address(host, port))
    assert Contact.parse(str(contact)) == Contact.parse(f" {contact} ".upper()) == contact


@repeatable
@given(ids, st.integers(0, 55), st.sampled_from("abcdefghijklmnopqrstuvwxyz234567"))
def test_one_wrong_letter_makes_no_other_id(id, at, letter):
    if letter != id[at]:
        with pytest.raises(ValueError, match="checksum"):
            parse_id(id[:at] + letter + id[at + 1 :])


@pytest.mark.parametrize("text", ["fe80::1%eth\x01\x00", "[fe80::1%a b]:1", "\u0130.example"])
def test_an_address_that_could_not_be_written_back_is_refused(text):
    with pytest.raises(ValueError, match="is no address"):
        Address.parse(text, 1)
