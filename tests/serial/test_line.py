"""The line protocol on its own, with a seed and a clock of ours."""

import pytest

from mobistream.serial.line import GIVE_UP_AFTER, THEIRS, Line
from mobistream.serial.packets import (
    MAX_DATA,
    Damaged,
    Packet,
    PacketKind,
    Splitter,
    decode,
    encode,
)
from tests.serial.pair import End, Pair
from tests.traffic import payload


def efficiency(pair, size):
    data = payload(size)
    channel = pair.a.send(data) ^ THEIRS
    seconds = pair.until(lambda: len(pair.b.received[channel]) >= size)
    assert pair.b.received[channel] == data
    return size / seconds / pair.rate


@pytest.mark.parametrize("size", [0, 1, 248, 249, 250, 503, MAX_DATA])
@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_a_packet_is_found_after_noise(size, byte):
    packet = Packet(PacketKind.DATA, 1, 2, 3, byte * size)
    frames = Splitter().feed(payload(3000) + encode(packet, 7))
    assert [each for frame in frames if (each := decode(frame, 7))] == [packet]


def test_no_flipped_bit_changes_a_packet_and_most_leave_the_header_to_nak():
    packet = Packet(PacketKind.DATA, 1, 2, 3, payload(100))
    encoded = int.from_bytes(encode(packet, 7)[1:-1])
    results = [
        decode(frame, 7)
        for bit in range(110 * 8)
        for frame in Splitter().feed((encoded ^ 1 << bit).to_bytes(110) + b"\0")
    ]
    assert set(results) <= {None, Damaged(PacketKind.DATA, 2), packet}
    assert results.count(Damaged(PacketKind.DATA, 2)) > 100 * 8


@pytest.mark.parametrize("seed", range(8))
def test_channels_stay_exact_through_loss_corruption_and_inserted_noise(seed):
    baud, delay = [9600, 115_200][seed % 2], [0, 0.05, 0.4][seed % 3]
    pair = Pair(baud, delay=delay, flip=3e-4, drop=1e-3, insert=1e-3, seed=seed)
    ways = [(pair.a, pair.b), (pair.a, pair.b), (pair.b, pair.a)]
    expected = []
    for number, (sender, receiver) in enumerate(ways):
        channel = sender.send(data := payload(12_000, seed + number))
        sender.line.channels.close(channel)
        expected.append((receiver, channel ^ THEIRS, data))
    pair.until(lambda: pair.a.line.is_settled and pair.b.line.is_settled)
    for receiver, channel, data in expected:
        assert receiver.received[channel] == data and channel in receiver.closed
    assert not pair.a.resets and not pair.b.resets


@pytest.mark.parametrize(("flip", "share"), [(0, 0.95), (1e-4, 0.72), (1e-3, 0.42)])
def test_the_packet_size_follows_the_noise(flip, share):
    assert efficiency(Pair(flip=flip, delay=0.01), 100_000) > share


def test_a_lost_ack_does_not_livelock():
    """Every repeat is behind the receiver's window, so only the nak beside it can draw an ack."""
    pair = Pair()
    pair.back.is_cut = True
    channel = pair.a.send(data := payload(50_000)) ^ THEIRS
    pair.wait(10)
    stalled_at = len(pair.b.received[channel])
    pair.wait(10)
    assert 0 < stalled_at == len(pair.b.received[channel]) < len(data)  # the window is full
    pair.back.is_cut = False
    pair.until(lambda: pair.b.received[channel] == data, within=20)


def test_large_packets_get_through_when_the_line_turns_bad():
    pair = Pair()
    channel = pair.a.send(data := payload(80_000)) ^ THEIRS
    pair.wait(5)
    assert pair.a.line.estimator.size == MAX_DATA
    pair.forth.flip = pair.back.flip = 1e-3
    pair.until(lambda: pair.b.received[channel] == data, within=20)
    assert pair.a.line.estimator.size < 100


def test_a_long_delay_causes_few_repeats():
    pair = Pair(9600, delay=1.0)
    assert efficiency(pair, 50_000) > 0.85


def test_a_radio_that_is_slower_than_its_port_is_not_flooded():
    pair = Pair(57_600, delay=0.05)
    pair.forth.rate /= 3
    assert efficiency(pair, 60_000) > 0.28


def test_a_keystroke_overtakes_a_bulk_channel():
    pair = Pair(9600)
    pair.a.send(payload(50_000))
    pair.wait(10)
    channel = pair.a.send(b"k") ^ THEIRS
    assert pair.until(lambda: pair.b.received[channel]) < 0.6


def test_a_restart_resets_the_channels_and_old_packets_are_noise():
    pair = Pair(delay=0.2)
    pair.a.send(payload(50_000))
    pair.wait(1)
    pair.b = End(b"c", pair.rate)
    pair.until(lambda: pair.a.line.far_name == b"c" * 16)
    assert pair.a.resets == ["the other end of the line restarted"]
    pair.a.send(b"afresh")
    pair.until(lambda: pair.a.line.is_settled)
    assert pair.b.received == {THEIRS: b"afresh"}


def test_a_short_cut_loses_nothing_and_a_long_one_starts_a_new_session():
    pair = Pair()
    for seconds, survives in (GIVE_UP_AFTER / 2, True), (GIVE_UP_AFTER * 2, False):
        pair.forth.is_cut = True
        channel = pair.a.send(b"hello") ^ THEIRS
        pair.wait(seconds)
        pair.forth.is_cut = False
        pair.wait(5)
        assert (pair.b.received[channel] == b"hello") == survives == (not pair.b.resets)
    assert pair.a.resets[0] == "the line went dead"
    pair.b.received.clear()
    assert efficiency(pair, 1000)


def test_a_fade_that_begins_inside_a_packet_does_not_slow_later_repairs():
    pair = Pair()
    pair.wait(1)
    channel = pair.a.send(b"hello") ^ THEIRS
    damaged = pair.a.line.transmit(pair.now).replace(b"hello", b"jello")
    pair.b.note(pair.b.line.receive(damaged, pair.now))
    pair.forth.is_cut = pair.back.is_cut = True
    pair.wait(GIVE_UP_AFTER / 2)
    pair.forth.is_cut = pair.back.is_cut = False
    pair.until(lambda: pair.b.received[channel] and pair.a.line.is_settled)
    pair.back.is_cut = True
    channel = pair.b.send(b"lost once") ^ THEIRS
    pair.wait(0.1)
    pair.back.is_cut = False
    assert pair.until(lambda: pair.a.received[channel]) < 5


def test_a_line_that_echoes_never_comes_up():
    line = Line(b"a" * 16, 960)
    for now in range(10):
        assert list(line.receive(line.transmit(now), now)) == []
    assert not line.is_up


def test_channel_numbers_run_out_and_come_back():
    pair = Pair()
    channels = [pair.a.send(b"x") for _ in range(THEIRS)]
    assert pair.a.line.channels.open() is None
    pair.a.line.channels.close(channels[5])
    pair.until(lambda: pair.a.line.is_settled and pair.b.line.is_settled)
    assert pair.a.line.channels.open() == channels[5]


def test_an_idle_line_is_silent():
    pair = Pair()
    pair.wait(1)
    before = pair.forth.carried, pair.back.carried
    pair.wait(3600)
    assert (pair.forth.carried, pair.back.carried) == before
