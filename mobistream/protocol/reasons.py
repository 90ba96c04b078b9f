"""Why a stream or a session ends badly, or is refused."""

import enum
from dataclasses import dataclass

from mobistream.protocol.codec import ProtocolError, VersionMismatch, printable


class Reason(enum.StrEnum):
    ABORTED = "aborted"
    HANDLER_FAILED = "handler_failed"
    SHUTDOWN = "shutdown"
    PEER_CLOSED = "peer_closed"
    RESTARTED = "restarted"
    UNKNOWN_STREAM = "unknown_stream"
    PATIENCE = "patience"
    LINGER = "linger"
    NOT_ALLOWED = "not_allowed"
    BUSY = "busy"
    PROTOCOL_ERROR = "protocol_error"
    VERSION = "version"
    NO_SERVICE = "no_service"
    WRONG_INSTANCE = "wrong_instance"
    IDLE = "idle"
    WRONG_KIND = "wrong_kind"


_WORDING = {
    Reason.ABORTED: "{end} aborted the stream",
    Reason.HANDLER_FAILED: "{end}'s handler raised or was cancelled",
    Reason.SHUTDOWN: "{end} shut down",
    Reason.PEER_CLOSED: "the peer closed the stream and reads no more",
    Reason.RESTARTED: "the peer restarted",
    Reason.UNKNOWN_STREAM: "the peer no longer knows the stream",
    Reason.PATIENCE: "{end} ran out of patience with the outage",
    Reason.LINGER: "{end} shut down before its last bytes could be delivered",
    Reason.NOT_ALLOWED: "{end} does not allow that identity",
    Reason.BUSY: "{end} is at its limit of streams",
    Reason.PROTOCOL_ERROR: "{end} saw a protocol error",
    Reason.VERSION: "the peer speaks another protocol version",
    Reason.NO_SERVICE: "the peer does not serve that name",
    Reason.WRONG_INSTANCE: "another process of the peer answered",
    Reason.IDLE: "{end} closed a session that had no streams",
    Reason.WRONG_KIND: "that service is of another kind",
}


@dataclass(frozen=True, slots=True)
class Loss:
    reason: Reason
    by_peer: bool
    detail: str = ""

    @classmethod
    def told(cls, reason: Reason, detail: str) -> "Loss":
        return cls(reason, by_peer=True, detail=printable(detail))

    @classmethod
    def of_error(cls, error: ProtocolError | str) -> "Loss":
        reason = Reason.VERSION if isinstance(error, VersionMismatch) else Reason.PROTOCOL_ERROR
        return cls(reason, by_peer=False, detail=str(error))

    def __str__(self) -> str:
        text = _WORDING[self.reason].format(end="the peer" if self.by_peer else "this end")
        return f"{text} ({self.detail})" if self.detail else text
