"""One frame can't cost much more than its size."""

import pytest

from mobistream.discovery.messages import AS_ENDPOINT, AS_NAMESERVER
from mobistream.ids import id_of, parse_id
from mobistream.protocol.addresses import Address, AddressUpdate
from mobistream.protocol.codec import HEADER, MAX_ARRAY, MAX_CONTROL, Parser, ProtocolError
from mobistream.protocol.frames import SESSION
from mobistream.protocol.reasons import Reason
from tests.limits.rogue import KIB, MIB, Rogue, echo_time, holding_at_most, serve

VOCABULARIES = pytest.mark.parametrize(
    "codec", [SESSION, AS_NAMESERVER, AS_ENDPOINT], ids=["stream", "daemon", "client"]
)


def refuse(codec, data, cause):
    with pytest.raises(ProtocolError, match=cause):
        Parser(codec, greeted=True).feed(data)


@VOCABULARIES
def test_an_oversized_frame_is_refused_before_any_room_is_made_for_it(codec):
    with holding_at_most(64 * KIB, even_briefly=True):
        refuse(codec, HEADER.pack(10 << 24 | codec.limits[10] + 1), "oversized")
        refuse(codec, HEADER.pack(2**24 - 1), "oversized")


@VOCABULARIES
@pytest.mark.parametrize("claim", [MAX_ARRAY, MAX_CONTROL, 2**32 - 1])
@pytest.mark.parametrize("kind", b"\xdd\xdf\xdb\xc6\xc9", ids=["array", "map", "str", "bin", "ext"])
def test_nested_claims_of_great_length_take_little_memory(codec, claim, kind):
    size = codec.limits[10]
    frame = HEADER.pack(10 << 24 | size) + ((bytes([kind]) + claim.to_bytes(4)) * size)[:size]
    with holding_at_most(3 * MIB, even_briefly=True):
        refuse(codec, frame, "malformed")


def test_a_host_longer_than_any_name_is_refused():
    frame = SESSION.encode([AddressUpdate(0, (Address("x" * 253, 1),), None)])
    longer = frame[4:].replace(b"\xd9\xfd", b"\xd9\xfex")
    refuse(SESSION, HEADER.pack(frame[0] << 24 | len(longer)) + longer, "too long")


def test_the_padding_around_an_id_is_not_remembered():
    id = id_of(bytes(32))
    with holding_at_most(64 * KIB):
        assert {parse_id(id.ljust(100_000 + extra)) for extra in range(50)} == {id}


@pytest.mark.virtual
async def test_an_oversized_frame_ends_only_its_own_session(world):
    server = await serve(await world.endpoint())
    session = await Rogue(world.network.machine(), server).open("echo")
    session.link.send([bytearray(HEADER.pack(2**24 - 1))])
    assert (await session.ended()).reason is Reason.PROTOCOL_ERROR
    assert await echo_time(await world.endpoint(), server) < 0.1
