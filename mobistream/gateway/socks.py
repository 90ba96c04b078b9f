"""The server's side of SOCKS5 (RFC 1928), with no I/O. It takes no login, and only names."""

import enum
from dataclasses import dataclass

VERSION = 5
NO_LOGIN, NO_METHOD = b"\5\0", b"\5\xff"  # These answer a greeting.
_CONNECT, _NAME = 1, 3


class ReplyCode(enum.IntEnum):
    SUCCEEDED = 0
    FAILURE = 1
    NOT_ALLOWED = 2
    HOST_UNREACHABLE = 4
    REFUSED = 5
    COMMAND_NOT_SUPPORTED = 7

    @property
    def reply(self) -> bytes:
        return bytes([VERSION, self, 0, 1]) + bytes(6)


class SocksError(Exception):
    def __init__(self, code: ReplyCode, text: str) -> None:
        super().__init__(text)
        self.code = code


def take_greeting(data: bytearray) -> bytes | None:
    """Remove a whole greeting from `data`, and give its answer."""
    if len(data) < 2 or len(data) < (size := 2 + data[1]):
        return None
    methods = data[2:size]
    del data[:size]
    return NO_LOGIN if 0 in methods else NO_METHOD


@dataclass(frozen=True, slots=True)
class SocksRequest:
    host: str
    port: int
    size: int

    @classmethod
    def read(cls, data: bytearray) -> "SocksRequest | None":
        """Give the request at the start of `data`, once it is whole."""
        if len(data) < 5:
            return None
        version, command, _, kind, length = data[:5]
        if (version, command) != (VERSION, _CONNECT):
            raise SocksError(ReplyCode.COMMAND_NOT_SUPPORTED, "only SOCKS5's CONNECT is carried")
        if kind != _NAME:
            cure = "have the client send the name, as with socks5h://"
            text = f"an IP address is no name in the fleet: {cure}"
            raise SocksError(ReplyCode.NOT_ALLOWED, text)
        if len(data) < (size := 7 + length):
            return None
        host, port = data[5 : size - 2], data[size - 2 : size]
        return cls(host.decode("latin-1"), int.from_bytes(port), size)
