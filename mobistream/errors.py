"""The errors that applications see. Each extends one that asyncio programs catch already."""

import os

from mobistream.protocol.reasons import Reason


class StreamLost(ConnectionResetError):
    """The stream ended for `reason`. The peer is known to hold our first `acked` bytes."""

    def __init__(self, message: str, reason: Reason, acked: int) -> None:
        super().__init__(message)
        self.reason = reason
        self.acked = acked

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.reason, self.acked)


class PeerRefused(ConnectionRefusedError):
    """The peer was reached, and said no for `reason`."""

    def __init__(self, message: str, reason: Reason) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.reason)


class PeerUnreachable(ConnectionError, TimeoutError):
    """No stream could be opened. The message says what was tried, and what happened."""


class ConfigError(ValueError):
    """A key, config or allow file can't be used. The message names the file and the cause."""


def describe(error: BaseException) -> str:
    """An error in a few words, without the address that asyncio adds."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or ("timed out" if isinstance(error, TimeoutError) else type(error).__name__)
