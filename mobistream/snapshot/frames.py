"""What the members of a group say to each other. Members are named by their ids."""

from dataclasses import dataclass

from mobistream.protocol.codec import MAX_ARRAY, Codec, Hello

MIB = 1 << 20
MAX_MEMBERS = MAX_ARRAY
MAX_MESSAGE = MIB


@dataclass(frozen=True, slots=True)
class Join:
    """The first word on every stream. `entry` is random, and new each time a member enters."""

    members: tuple[str, ...]
    entry: bytes


@dataclass(frozen=True, slots=True)
class Chosen:
    """From the lower id of a pair: of the streams between us, we use this one."""


@dataclass(frozen=True, slots=True)
class Ready:
    """The sender has a stream with every member. Only the frames below may follow."""


@dataclass(frozen=True, slots=True)
class Message:
    packed: bytes


@dataclass(frozen=True, slots=True)
class Marker:
    """The sender captured its state here. `running` are the starter's unfinished snapshots."""

    starter: str
    number: int
    running: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Piece:
    """To the starter: some of the sender's report."""

    number: int
    data: bytes
    last: bool


@dataclass(frozen=True, slots=True)
class Failed:
    """To the starter: the sender can't do its part of this snapshot."""

    number: int
    cause: str


@dataclass(frozen=True, slots=True)
class Cancel:
    """From the starter: forget this snapshot."""

    number: int


@dataclass(frozen=True, slots=True)
class Fault:
    """What a member did, or what befell it. As a frame: no snapshot can succeed any more."""

    member: str
    cause: str


GROUP = Codec(
    Hello("mobistream group", 1),
    {
        2: Join,
        3: Chosen,
        4: Ready,
        5: Message,
        6: Marker,
        7: Piece,
        8: Failed,
        9: Cancel,
        10: Fault,
    },
    max_control=MAX_MESSAGE + 16,
)
