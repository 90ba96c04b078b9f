"""A stand-in for TLS that is quick and proves nothing.

It takes the same flights, of about the same sizes, and gives nothing of a record before all of it.
"""

import contextlib
from unittest import mock

from mobistream.ids import ID_LENGTH
from mobistream.links.flow import RateLimiter
from mobistream.links.tls import RECORD_SIZE
from mobistream.protocol.frames import TOKEN_SIZE

HELLO, CERTIFICATE = 300, 600
HEADER, TAG = 5, bytes(17)


@contextlib.contextmanager
def in_place_of_tls():
    with (
        mock.patch("mobistream.links.manager.TlsContext", TlsContext),
        mock.patch("nameserver.daemon.TlsContext", TlsContext),
    ):
        yield


class TlsContext:
    def __init__(self, identity, instance=bytes(TOKEN_SIZE)):
        self.rate_limiter = RateLimiter()
        self._certificate = (identity.id.encode() + instance).ljust(CERTIFICATE)

    def start(self, *, dialling, address=None):
        return Tls(self._certificate, dialling)


class Tls:
    records = 0

    def __init__(self, certificate, dialling):
        self._certificate = certificate
        self._awaits_hello = not dialling
        self._dialling = dialling
        self._input = b""
        self._output = _record(bytes(HELLO)) if dialling else b""

    def feed(self, ciphertext):
        self._input += ciphertext

    def shake_hands(self):
        if (flight := self._next_record()) is None:
            return None
        if self._awaits_hello or self._dialling:
            self._output += _record(self._certificate)
        if self._awaits_hello:
            self._awaits_hello = False
            return None
        return flight[:ID_LENGTH].decode(), flight[ID_LENGTH:][:TOKEN_SIZE]

    def decrypt(self, ciphertext):
        self.feed(ciphertext)
        return b"".join(iter(self._next_record, None))

    def encrypt(self, pieces):
        for piece in pieces:
            for at in range(0, len(piece), RECORD_SIZE):
                self._output += _record(piece[at : at + RECORD_SIZE])
        return self.output()

    def output(self):
        output, self._output = self._output, b""
        return output

    def _next_record(self):
        end = HEADER + int.from_bytes(self._input[:HEADER])
        if len(self._input) < max(end, HEADER):
            return None
        record, self._input = self._input[HEADER : end - len(TAG)], self._input[end:]
        return record


def _record(body):
    return (len(body) + len(TAG)).to_bytes(HEADER) + body + TAG
