"""What the two ends of a stream say to each other. Positions here are modulo `wrap`."""

import re
from dataclasses import dataclass

from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.codec import Chunk, Codec, Hello
from mobistream.protocol.counters import MAX_WRAP, MIN_WRAP
from mobistream.protocol.reasons import Reason

VERSION = 1
TOKEN_SIZE = 16  # of stream and instance ids
_SERVICE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


def check_service(name: str) -> str:
    if not _SERVICE.fullmatch(name):
        raise ValueError(
            f"{name[:80]!r} is no service name: use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return name


def check_token(token: bytes) -> None:
    if len(token) != TOKEN_SIZE:
        raise ValueError(f"a token of {len(token)} bytes instead of {TOKEN_SIZE}")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A cut through both directions that both ends are known to have passed."""

    id: int
    sent: int
    received: int


@dataclass(frozen=True, slots=True)
class ResumeState:
    """Where one end stands, as it says in every handshake (rules 6 and 8)."""

    instance: bytes
    number: int
    acked: Checkpoint
    received: int
    stopped_at: int | None
    patience_ms: int
    heartbeat_ms: int | None

    def __post_init__(self) -> None:
        check_token(self.instance)
        if not self.number:
            raise ValueError("handshakes are numbered from 1")


@dataclass(frozen=True, slots=True)
class Open:
    stream: bytes
    service: str
    wrap: int
    standing: ResumeState

    def __post_init__(self) -> None:
        check_token(self.stream)
        check_service(self.service)
        if not MIN_WRAP <= self.wrap <= MAX_WRAP:
            raise ValueError(f"a wrap of {self.wrap}")


@dataclass(frozen=True, slots=True)
class Resume:
    stream: bytes
    service: str
    from_initiator: bool
    to_instance: bytes | None  # unknown to an end that gave up an unanswered `open`
    standing: ResumeState

    def __post_init__(self) -> None:
        check_token(self.stream)
        check_service(self.service)
        if self.to_instance is not None:
            check_token(self.to_instance)


@dataclass(frozen=True, slots=True)
class ResumeOk:
    """The answer to `open` as well as to `resume`."""

    standing: ResumeState


@dataclass(frozen=True, slots=True)
class Refuse:
    reason: Reason
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    checkpoint: Checkpoint


@dataclass(frozen=True, slots=True)
class Reply:
    id: int


@dataclass(frozen=True, slots=True)
class Credit:
    limit: int


@dataclass(frozen=True, slots=True)
class Eof:
    pass


@dataclass(frozen=True, slots=True)
class Stop:
    """The sender closed: whatever lies beyond `received` is thrown away."""

    received: int


@dataclass(frozen=True, slots=True)
class Closed:
    pass


@dataclass(frozen=True, slots=True)
class Abort:
    reason: Reason
    detail: str
    received: int  # so that the peer need not count as lost what only lacked a checkpoint


@dataclass(frozen=True, slots=True)
class Ping:
    pass


@dataclass(frozen=True, slots=True)
class Pong:
    pass


Handshake = Open | Resume | ResumeOk
Frame = (
    Chunk
    | Handshake
    | Refuse
    | Request
    | Reply
    | Credit
    | Eof
    | Stop
    | Closed
    | Abort
    | Ping
    | Pong
    | AddressUpdate
)

STREAM = Codec(
    Hello("mobistream", VERSION),
    {
        2: Ping,
        3: Pong,
        4: Open,
        5: Resume,
        6: ResumeOk,
        7: Refuse,
        8: Request,
        9: Reply,
        10: Credit,
        11: Eof,
        12: Stop,
        13: Closed,
        14: Abort,
        15: AddressUpdate,
    },
)
