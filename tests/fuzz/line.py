"""What must hold for any bytes on a serial line, and for any packets with a right checksum."""

from zlib import crc32

from mobistream.serial.line import EPOCH, SYNC, VERSION, Line, Received
from mobistream.serial.packets import (
    HEADER,
    MAX_DATA,
    PART,
    Packet,
    PacketKind,
    Splitter,
    decode,
    encode,
)

RATE = 960
NAME = b"a" * 16
OURS, THEIRS = NAME + EPOCH.pack(1), b"b" * 16 + EPOCH.pack(1)
KEY = crc32(THEIRS + OURS)
GREETING = Packet(PacketKind.SYNC, data=SYNC.pack(VERSION, THEIRS, crc32(OURS), True))
CONVERSATIONS = [
    [
        Packet(PacketKind.DATA, 0, 2, 0, b"b\0"),
        Packet(PacketKind.DATA, 0, 1, 1, b"a"),
        Packet(PacketKind.ACK, ack=2),
    ],
    [Packet(PacketKind.NAK, seq=1)] * 3
    + [Packet(PacketKind.CLOSE, 0x80, 1), Packet(PacketKind.CLOSE, 0, 2)],
    [Packet(PacketKind.PART, 0, 1, 0, PART.pack(at, 4) + b"xy") for at in (2, 0)],
    [Packet(PacketKind.DATA, 0, 1, 0, b"\xff" * 300), GREETING],
]
SEPARATOR = b"\xfe\xfe"


def _bare(packet):
    return HEADER.pack(packet.kind - 1, packet.channel, packet.seq, packet.ack) + packet.data


SEEDS = [b"".join(encode(packet, KEY) for packet in each) for each in CONVERSATIONS] + [
    SEPARATOR.join(map(_bare, each)) for each in CONVERSATIONS
]


def check_line(data):
    """The input is taken as bytes on the line, and then as packets for us to add checksums to."""
    frames = Splitter().feed(data)
    splitter, size = Splitter(), 1 + sum(data) % 61
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    assert [frame for piece in pieces for frame in splitter.feed(piece)] == frames
    packets = [each for frame in frames if isinstance(each := decode(frame, KEY), Packet)]
    for bare in data.split(SEPARATOR):
        if len(bare) >= HEADER.size:
            kind, *fields = HEADER.unpack_from(bare)
            packets.append(
                Packet(PacketKind(kind % len(PacketKind) + 1), *fields, bare[4 : 4 + MAX_DATA])
            )
    for packet in packets:
        assert [decode(frame, KEY) for frame in Splitter().feed(encode(packet, KEY))] == [packet]
    _run([data])
    _run([encode(packet, KEY) for packet in packets])


def _run(inputs):
    line = Line(NAME, RATE)
    list(line.receive(encode(GREETING, 0), 0))
    line.channels.write(line.channels.open(), bytes(2000))
    sent = len(line.transmit(0))
    for step, data in enumerate(inputs, 1):
        now = step / 4
        for event in line.receive(data, now):
            if isinstance(event, Received):
                assert len(event.data) <= MAX_DATA
                line.channels.write(event.channel, event.data)
        line.expire(now)
        sent += len(line.transmit(now))
        assert sent <= (now + 0.5) * RATE
        assert line.deadline > now
