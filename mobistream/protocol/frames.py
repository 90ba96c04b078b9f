"""What the two ends of a session say on a link. Positions here are modulo `wrap`."""

from mobistream.protocol.addresses import Address, AddressUpdate
from mobistream.protocol.codec import Chunk, Codec, Hello, message
from mobistream.protocol.reasons import Reason

VERSION = 2
TOKEN_SIZE = 16  # Session, stream and instance ids have this size.
MIN_WRAP, MAX_WRAP = 3, 1 << 32
MAX_QUERY = 200  # So many instances fit in one frame.
DIGEST_SIZE = 16
ROSTER = "roster"  # By this extension, a fleet's members pass its entries on.
PUNCH = "punch"  # By this one, a relayed session tries hole punching.
PACING = "pacing"  # By this one, a reply says when its request came.
DATAGRAMS = "datagrams"
MAX_DATAGRAM = 65_507  # This is UDP's limit over IPv4.


def check_token(token: bytes) -> None:
    if len(token) != TOKEN_SIZE:
        raise ValueError(f"a token of {len(token)} bytes instead of {TOKEN_SIZE}")


@message
class Checkpoint:
    """A cut through both directions that both ends are known to have passed."""

    id: int
    sent: int
    received: int


@message
class ResumeState:
    """Where one end stands, as it says in every handshake (rules 6 and 8)."""

    number: int
    acked: Checkpoint
    received: int
    patience_ms: int
    heartbeat_ms: int | None
    extensions: tuple[str, ...] = ()  # The sender understands these additions to this version.
    split: bool = False  # The dialler has reached us through a relay or a proxy.

    def __post_init__(self) -> None:
        if not self.number:
            raise ValueError("handshakes are numbered from 1")


@message
class Start:
    session: bytes
    wrap: int
    state: ResumeState

    def __post_init__(self) -> None:
        check_token(self.session)
        if not MIN_WRAP <= self.wrap <= MAX_WRAP:
            raise ValueError(f"a wrap of {self.wrap}")


@message
class Resume:
    session: bytes
    from_initiator: bool
    state: ResumeState

    def __post_init__(self) -> None:
        check_token(self.session)


@message
class ResumeOk:
    """The answer to `start` as well as to `resume`."""

    state: ResumeState


@message
class Standby:
    """Keep this link idle, as a `resume` for that session may come on it. The answer is `Pong`."""

    session: bytes
    from_initiator: bool

    def __post_init__(self) -> None:
        check_token(self.session)


@message
class Seek:
    """The data that follows on this link begins at this position."""

    position: int
    cancelled: tuple[int, ...] = ()  # The `reset` of these streams is further on (rule 19).


@message
class Request:
    checkpoint: Checkpoint


@message
class Reply:
    id: int
    idle: bool  # The sender awaits nothing of us, so its last data needs no sign of life.
    heard_ms: int | None = None  # The request came then, by the sender's clock.


@message
class Close:
    """The session is over. As an answer to `start` or `resume`, it is a refusal."""

    reason: Reason
    detail: str = ""


@message
class Ping:
    pass


@message
class Pong:
    pass


@message
class _Instances:
    instances: tuple[bytes, ...]

    def __post_init__(self) -> None:
        for instance in self.instances:
            check_token(instance)


@message
class Query(_Instances):
    """Which of these instances of your identity have ended? The answer is `Dead`."""


@message
class Dead(_Instances):
    """These ran on the sender's machine, and have ended."""


@message
class Cursor:
    """Which of a roster's entries somebody has: their number, and the sum of their hashes."""

    count: int
    digest: bytes


@message
class Summary:
    """The sender's cursor, and some of its earlier ones."""

    cursor: Cursor
    earlier: tuple[Cursor, ...]


@message
class Entries:
    entries: tuple[bytes, ...]
    cursor: Cursor  # It covers the sender's entries up to the last of these.
    more: bool
    time: int = 0  # A nameserver gives its Unix time.


@message
class Next:
    """Asks for the entries that follow those up to `cursor`."""

    cursor: Cursor


@message
class Punch:
    """The relay sees the sender at this address, from which it is about to connect to us."""

    address: Address


@message
class Datagram:
    flow: int  # This is its stream's number.
    sent_ms: int  # The application gave it then, by the sender's clock.
    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) > MAX_DATAGRAM:
            raise ValueError(f"a datagram of {len(self.data)} bytes")


@message
class TimeRequest:
    clock_ms: int


@message
class TimeReply:
    request_ms: int  # It repeats the request's.
    clock_ms: int


RosterNotice = Summary | Entries | Next
# A session passes these on unread.
Notice = AddressUpdate | Query | Dead | Punch | TimeRequest | TimeReply | RosterNotice
Handshake = Start | Resume | ResumeOk
Frame = Chunk | Datagram | Handshake | Seek | Request | Reply | Close | Ping | Pong | Notice

SESSION = Codec(
    Hello("mobistream", VERSION),
    {
        2: Ping,
        3: Pong,
        4: Start,
        5: Resume,
        6: ResumeOk,
        7: Close,
        8: Request,
        9: Reply,
        10: Seek,
        11: AddressUpdate,
        12: Query,
        13: Dead,
        14: Standby,
        15: Summary,
        16: Entries,
        17: Next,
        18: Punch,
        19: Datagram,
        20: TimeRequest,
        21: TimeReply,
    },
    limits={Datagram: MAX_DATAGRAM + 64},
)
