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
from mobistream.protocol import mux_frames as m
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import HEADER, MAX_INT
from tests.fuzz import frames, mux, session
from tests.fuzz.targets import TARGETS

repeatable = settings(
    derandomize=True, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)

ids = st.binary(min_size=32, max_size=32).map(id_of)
small = st.integers(0, frames.WRAP)
checkpoints = st.builds(f.Checkpoint, st.integers(0, 3), small, small)
states = st.builds(
    dataclasses.replace,
    st.just(frames.STATE),
    number=st.integers(1, 9),
    acked=checkpoints,
    received=small,
)
data = st.binary(min_size=1, max_size=3)
reasons, details = st.sampled_from(Reason), st.text(max_size=5)
session_frames = st.one_of(
    data,
    st.sampled_from([f.Ping(), f.Pong(), f.Query(()), f.Dead(()), frames.WHERE]),
    st.builds(f.Seek, small),
    st.builds(f.Reply, small, st.booleans()),
    st.builds(f.Request, checkpoints),
    st.builds(f.Close, reasons, details),
    st.builds(f.ResumeOk, states),
    st.builds(dataclasses.replace, st.just(frames.RESUME), state=states),
)
credits = small | st.just(MAX_INT)
mux_frames = st.one_of(
    data,
    st.builds(m.Eof),
    st.builds(mux.opening, st.sampled_from(mux.Deed), credits),
    *(st.builds(kind, credits) for kind in (m.Accept, m.Release, m.Stop)),
    st.builds(m.Refuse, reasons, details),
    st.builds(m.WindowUpdate, small, credits),
    st.builds(m.Reset, reasons, details, small),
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

    @repeatable
    @given(damaged(target.seeds))
    def check(data):
        target.check(data)

    check()


def test_the_seeds_hold_every_kind_of_frame():
    for codec, seeds in (f.SESSION, frames.CONVERSATIONS), (AS_ENDPOINT, [frames.MESSAGES]):
        kinds = {type(frame) for seed in seeds for frame in [codec.hello, *seed]}
        assert kinds == {bytes, *codec.messages.values()}
    kinds = {type(frame) for seed in mux.CONVERSATIONS for _, frame in seed}
    assert kinds == {bytes, *m.MESSAGES.values()}


def test_the_seeds_are_what_an_honest_peer_could_say():
    """Or a fuzzer would start from inputs that end early."""
    for seed in TARGETS["session"].seeds:
        assert session.check_session(seed) is not Reason.PROTOCOL_ERROR
    for seed in TARGETS["mux"].seeds:
        assert mux.check_mux(seed) is None


@repeatable
@given(st.sampled_from([f.SESSION, AS_ENDPOINT]), st.integers(1, 24), st.lists(values, max_size=5))
def test_any_msgpack_in_any_frame_is_read_or_refused(codec, kind, fields):
    body = msgpack.packb(fields)
    frame = HEADER.pack(kind << 24 | len(body)) + body
    frames.check_frames(codec, codec.encode([codec.hello]) + frame)


@repeatable
@given(st.lists(session_frames, max_size=12))
def test_a_session_keeps_its_bounds_under_any_order_of_frames(sent):
    session.check_session(f.SESSION.encode([f.SESSION.hello, frames.START, f.Seek(0), *sent]))


@repeatable
@given(st.integers(1, 9), st.lists(values, max_size=4))
def test_any_msgpack_in_any_frame_of_a_stream_is_read_or_refused(kind, fields):
    body = msgpack.packb(fields)
    mux.check_mux(m.HEADER.pack(kind << 24 | len(body), 2) + body)


@repeatable
@given(st.lists(st.tuples(st.integers(1, 4), mux_frames), max_size=12))
def test_a_multiplexer_keeps_its_bounds_under_any_order_of_frames(sent):
    mux.check_mux(mux.encode([(1, mux.opening(mux.Deed.ECHO, 5)), (2, m.Accept(0)), *sent]))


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


def test_the_seeds_for_flows_get_as_far_as_a_delivery():
    assert list(map(TARGETS["flows"].check, TARGETS["flows"].seeds)) == [1, 1, 0]
