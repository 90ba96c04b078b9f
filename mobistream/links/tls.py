"""Mutual TLS 1.3 in memory.

A certificate carries a key, and as its serial number an instance id. So a dialler knows which
process it has reached before it sends anything. Names and dates mean nothing.
"""

import datetime
import mmap
import struct
from collections.abc import Iterator

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from OpenSSL import SSL

from mobistream.identity import Identity
from mobistream.ids import id_of
from mobistream.links.flow import LARGEST_CHUNK, RateLimiter, keep_freed_pages
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Chunk
from mobistream.protocol.frames import TOKEN_SIZE

RECORD_SIZE = 1 << 14
# RFC 8446 allows 2^24.5 records under one AES-GCM key. pyOpenSSL can't update a key, so the link
# is replaced.
MAX_RECORDS = 1 << 23
# A record is its type and version, its length, its plaintext, and a trailer of type and tag.
_HEADER, _APPLICATION_DATA, _TRAILER = struct.Struct("!3sH"), b"\x17\x03\x03", 17
_MODE_PARTIAL_WRITE = 1  # This is from openssl/ssl.h.
_CIPHERS = b"TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256:TLS_AES_256_GCM_SHA384"


class TlsError(ConnectionError):
    """The other end does not speak our TLS, or the bytes were changed on their way."""


class WrongKey(TlsError):
    """The other end is not who we meant to reach."""


class ForeignCertificate(WrongKey):
    """It is some other TLS server, such as a web site on the same port."""


class TlsContext:
    """What all of an endpoint's links share."""

    def __init__(self, identity: Identity, instance: bytes = b"") -> None:
        keep_freed_pages()
        self.receive_buffer = _buffer(LARGEST_CHUNK + RECORD_SIZE)
        self._plaintext = _buffer(len(self.receive_buffer) + 2 * RECORD_SIZE)
        self.rate_limiter = RateLimiter()
        self._context = context = SSL.Context(SSL.TLS_METHOD)
        context.set_min_proto_version(SSL.TLS1_3_VERSION)
        context.use_certificate(_self_signed(identity, instance))
        context.use_privatekey(identity.private_key)
        # No chain is judged. OpenSSL still checks that the other end holds its certificate's key.
        context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, lambda *_: True)
        # A resumed session would skip that check.
        context.set_options(SSL.OP_NO_TICKET)
        context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
        context.set_tls13_ciphersuites(_CIPHERS)
        context.set_mode(SSL.MODE_RELEASE_BUFFERS)
        context.clear_mode(_MODE_PARTIAL_WRITE)  # One call then encrypts many records.

    def start(self, *, dialling: bool, address: Address | None = None) -> "Tls":
        """If `address` has a name, it is sent in the clear, for fronts and firewalls to go by."""
        connection = SSL.Connection(self._context)
        if address and not address.ip:
            connection.set_tlsext_host_name(address.ascii_host.removesuffix(".").encode())
        (connection.set_connect_state if dialling else connection.set_accept_state)()
        return Tls(connection, self._plaintext)


class Tls:
    """One end of a TLS connection. Feed it ciphertext, and collect what it has to send."""

    __slots__ = ("_connection", "_plaintext", "records")

    def __init__(self, connection: SSL.Connection, plaintext: memoryview) -> None:
        self._plaintext = plaintext
        self._connection = connection
        self.records = 0  # We have sent no more records than this.

    def feed(self, ciphertext: Chunk) -> None:
        if ciphertext:
            self._connection.bio_write(ciphertext)

    def shake_hands(self) -> tuple[str, bytes] | None:
        """Go on with the handshake. Once it is done, give the other end's id and instance."""
        try:
            self._connection.do_handshake()
        except SSL.WantReadError:
            return None
        except SSL.Error as error:
            raise _failure(error) from None
        try:
            certificate = self._connection.get_peer_certificate(as_cryptography=True)
            key = certificate.public_key() if certificate else None
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            key = None
        if not (isinstance(key, Ed25519PublicKey) and certificate):
            raise ForeignCertificate("wrong key: its certificate is not a mobistream identity")
        instance = certificate.serial_number % (1 << 8 * TOKEN_SIZE)
        return id_of(key.public_bytes_raw()), instance.to_bytes(TOKEN_SIZE)

    def decrypt(self, ciphertext: Chunk) -> Chunk:
        """The result holds only until the endpoint's next read, as its buffer is used again.

        Fresh ones would have the allocator give their pages back, and fault them in anew.
        """
        buffer, count = self._plaintext, 0
        try:
            if ciphertext:
                self._connection.bio_write(ciphertext)
            count = self._connection.recv_into(buffer, RECORD_SIZE)
            header = _HEADER.pack(_APPLICATION_DATA, length := count + _TRAILER)
            if len(ciphertext) == len(header) + length and ciphertext[: len(header)] == header:
                # That was one whole record, and asking for another would only raise.
                return buffer[:count]
            while count + RECORD_SIZE <= len(buffer):
                count += self._connection.recv_into(buffer[count:], RECORD_SIZE)
            return bytes(buffer[:count]) + self.decrypt(b"")
        except SSL.WantReadError:
            return buffer[:count]
        except SSL.Error as error:
            raise _failure(error) from None

    def encrypt(self, pieces: list[Chunk]) -> bytes:
        # This leaves room for the records' headers, and any end of the handshake.
        size = RECORD_SIZE
        try:
            for piece in pieces:
                size += self._connection.send(piece)
            ciphertext = self._connection.bio_read(size)
        except SSL.Error as error:
            raise _failure(error) from None
        self.records += len(pieces) + size // RECORD_SIZE - 1
        return ciphertext + self.output() if len(ciphertext) == size else ciphertext

    def output(self) -> bytes:
        try:
            ciphertext = self._connection.bio_read(RECORD_SIZE)
        except SSL.WantReadError:
            return b""
        return ciphertext + self.output() if len(ciphertext) == RECORD_SIZE else ciphertext


class RecordEnds:
    """Follows the records' headers, so that a reader can stop decrypting after any record."""

    __slots__ = ("_header", "_left")

    def __init__(self) -> None:
        self._header, self._left = b"", 0

    def find(self, ciphertext: Chunk) -> Iterator[int]:
        """Give each place at which a record ends in the connection's next bytes."""
        at = 0
        while at < len(ciphertext):
            if not self._left:
                missing = _HEADER.size - len(self._header)
                self._header += ciphertext[at : at + missing]
                at += missing
                if len(self._header) < _HEADER.size:
                    break
                self._header, self._left = b"", _HEADER.unpack(self._header)[1]
            step = min(self._left, len(ciphertext) - at)
            at, self._left = at + step, self._left - step
            if not self._left:
                yield at

    def skip(self, ciphertext: Chunk) -> None:
        for _ in self.find(ciphertext):
            pass


def _buffer(size: int) -> memoryview:
    """Unlike a `bytearray`, it takes memory only as far as it is used."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


def _failure(error: SSL.Error) -> TlsError:
    causes = error.args[0] if error.args and isinstance(error.args[0], list) else []
    return TlsError(f"TLS failed: {causes[0][-1] if causes else 'closed by the other end'}")


def _self_signed(identity: Identity, instance: bytes) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "mobistream")])
    key = identity.private_key
    for_ever = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
    serial = int.from_bytes(b"\1" + instance)  # It must be positive.
    return x509.CertificateBuilder(name, name, key.public_key(), serial, *for_ever).sign(key, None)
