"""A relayed link is encrypted only once, and still looks like one TLS connection."""

import asyncio
import dataclasses
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobistream.discovery import messages as m
from mobistream.links.flow import RateLimiter
from mobistream.links.link import Link
from mobistream.links.tls import RecordEnds
from mobistream.protocol.frames import SESSION
from tests.roaming.test_bulk import transfer

HANDSHAKE, APPLICATION_DATA = 22, 23


def record(body):
    return b"\x17\x03\x03" + len(body).to_bytes(2) + body


@given(st.lists(st.binary(max_size=20)), st.integers(1, 30))
def test_the_ends_of_records_are_found_however_the_bytes_are_cut(bodies, size):
    records, finder = list(map(record, bodies)), RecordEnds()
    data = b"".join(records)
    cuts = range(0, len(data), size)
    found = [at + end for at in cuts for end in finder.find(memoryview(data)[at : at + size])]
    assert found == list(itertools.accumulate(map(len, records)))


@pytest.fixture
def heard(monkeypatch):
    """All that each link has read, which it gets in pieces of a few bytes at first."""

    def data_received(link, data):
        for at in range(0, len(data) or 1, step := 7 if len(heard.get(link, "")) < 9000 else 9999):
            real(link, piece := data[at : at + step])
            heard.setdefault(link, bytearray()).extend(piece)

    heard, real = {}, Link.data_received
    monkeypatch.setattr(Link, "data_received", data_received)
    return heard


async def relayed(world):
    ends = [await world.endpoint(world.network.machine(nat=True)) for _ in range(2)]
    return await world.connect(*ends)


def is_bare(heard, end):
    """Has the inner link's latest ciphertext come on the outer one just as it is?"""
    link = end.stream.driver.link
    return heard[link.outer].endswith(heard[link][-2000:])


async def carry_both_ways(pair):
    await transfer(pair.client, pair.server, 100_000)
    await transfer(pair.server, pair.client, 100_000)
    await asyncio.sleep(1)
    assert pair.client.stream.stats.resumes == 0


@pytest.mark.virtual
async def test_a_firewall_sees_one_handshake_and_then_only_records_of_data(world, heard):
    await carry_both_ways(pair := await relayed(world))
    assert is_bare(heard, pair.client) and is_bare(heard, pair.server)
    outer = [data for link, data in heard.items() if link._codec is not SESSION]
    assert sum(len(data) > 100_000 for data in outer) == 4
    for data in outer:
        *starts, end = 0, *RecordEnds().find(bytes(data))
        kinds = [data[at] for at in starts]
        assert end == len(data) and kinds[0] == HANDSHAKE and set(kinds[2:]) == {APPLICATION_DATA}


@pytest.mark.virtual
@pytest.mark.parametrize("older", [{0}, {1}, {0, 1}], ids=["caller", "target", "nameserver"])
async def test_an_older_end_or_nameserver_keeps_the_outer_tls(world, heard, monkeypatch, older):
    def send(link, frames):
        if frames and isinstance(frames[-1], m.Spliced) and next(ends) % 2 in older:
            frames = [dataclasses.replace(frames[-1], may_unwrap=False)]
        real(link, frames)

    ends, real = itertools.count(), Link.send
    monkeypatch.setattr(Link, "send", send)
    monkeypatch.setattr(RateLimiter, "rest", lambda *_: pytest.fail("it passed for a flood"))
    await carry_both_ways(pair := await relayed(world))
    assert not (is_bare(heard, pair.client) or is_bare(heard, pair.server))
