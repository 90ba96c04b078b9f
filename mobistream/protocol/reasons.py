"""Why a stream ends badly, or a link is turned away."""

import enum
from dataclasses import dataclass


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


# These refusals fail one attempt. Every other ends the stream.
TRY_AGAIN = frozenset({Reason.NO_SERVICE, Reason.WRONG_INSTANCE})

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
}


@dataclass(frozen=True, slots=True)
class Loss:
    reason: Reason
    by_peer: bool
    detail: str = ""

    def __str__(self) -> str:
        text = _WORDING[self.reason].format(end="the peer" if self.by_peer else "this end")
        return f"{text} ({self.detail})" if self.detail else text
