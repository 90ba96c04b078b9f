"""Finding a peer on the LAN by multicast. docs/spec/lan-protocol.md has the format.

Both the question and the answer are encrypted with a key that is made from the peer's id. So only
somebody who knows that id gets an answer, and a listener learns nothing of who is sought.
"""

import asyncio
import contextlib
import hashlib
import struct
from collections.abc import Callable
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from mobistream.ids import key_of
from mobistream.links.manager import LinkManager
from mobistream.protocol.addresses import Address
from mobistream.protocol.frames import TOKEN_SIZE
from mobistream.protocol.rates import TokenBucket
from mobistream.system.interfaces import LocalAddress
from mobistream.tasks import Timer

QUESTION, ANSWER = b"mbq1", b"mba1"
TICKET_SIZE, NONCE_SIZE = 12, 12
_HEADER = struct.Struct(f"!4s{TICKET_SIZE}s{NONCE_SIZE}s")
_BODY = struct.Struct(f"!{TOKEN_SIZE}sH")
ANY_INSTANCE = bytes(TOKEN_SIZE)

# An endpoint sends so many answers a second, and as many questions each for its own streams and for
# its absent clients.
SEND_RATE, SEND_BURST = 50, 100
# The gap between questions doubles, as a metered uplink may look like a LAN. An end that arrives
# with a stream asks at once, so the other need not ask often.
FIRST_GAP, LONGEST_GAP, LONGEST_BACKGROUND_GAP = 0.25, 60.0, 300.0
MAX_FOUND = 32


class Plaintext(NamedTuple):
    """A question has no port."""

    instance: bytes
    port: int = 0


def cipher_for(id: str) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(hashlib.sha256(b"mobistream lan 1\0" + key_of(id)).digest())


def seal(
    cipher: ChaCha20Poly1305, kind: bytes, ticket: bytes, nonce: bytes, body: Plaintext
) -> bytes:
    header = _HEADER.pack(kind, ticket, nonce)
    return header + cipher.encrypt(nonce, _BODY.pack(*body), header)


def unseal(cipher: ChaCha20Poly1305, kind: bytes, packet: bytes) -> Plaintext | None:
    header, sealed = packet[: _HEADER.size], packet[_HEADER.size :]
    if packet.startswith(kind):
        with contextlib.suppress(InvalidTag, struct.error):
            _, _, nonce = _HEADER.unpack(header)
            return Plaintext(*_BODY.unpack_from(cipher.decrypt(nonce, sealed, header)))
    return None


def _ticket_of(packet: bytes) -> bytes:
    return packet[len(QUESTION) :][:TICKET_SIZE]


class Lan:
    """Owns an endpoint's multicast sockets. It answers questions, and carries each `LanSearch`."""

    def __init__(self, links: LinkManager, own_id: str, is_serving: Callable[[], object]) -> None:
        self.host = links.host
        self.searches: dict[bytes, LanSearch] = {}  # Each is under its ticket.
        self._links, self._is_serving = links, is_serving
        self._cipher = cipher_for(own_id)
        self._loop = asyncio.get_running_loop()
        self._multicast = self.host.open_multicast(self._on_question, self._on_answer)
        self._answers, self._own, self._background = (
            TokenBucket(SEND_RATE, SEND_BURST) for _ in range(3)
        )
        self.on_network_change()

    @property
    def interfaces(self) -> list[str]:
        return list(dict.fromkeys(each.interface for each in self._addresses))

    def on_network_change(self) -> None:
        self._addresses: list[LocalAddress] = self._links.monitor.lan_addresses()
        self._multicast.join(own for each in self._links.listening for own in self._served_by(each))

    def ask(self, search: "LanSearch", *, background: bool) -> None:
        questions = self._background if background else self._own
        if self._addresses and questions.try_take(self._loop.time()):
            body = Plaintext(search.instance)
            question = self._seal(search.cipher, QUESTION, search.ticket, body)
            self._multicast.send_to_group(question, self._addresses)

    def close(self) -> None:
        self._addresses = []
        self._multicast.close()

    def _served_by(self, listening: Address) -> list[LocalAddress]:
        ip = listening.host.partition("%")[0]
        return [each for each in self._addresses if listening.is_wildcard or each.ip == ip]

    def _on_question(self, packet: bytes, source: Address) -> None:
        """A server answers for any instance, as it may know that the one sought has ended."""
        instance, question = self._links.instance, unseal(self._cipher, QUESTION, packet)
        if not (question and (question.instance == instance or self._is_serving())):
            return
        for each in filter(self._served_by, self._links.listening):
            if self._answers.try_take(self._loop.time()):
                body = Plaintext(instance, each.port)
                answer = self._seal(self._cipher, ANSWER, _ticket_of(packet), body)
                self._multicast.reply(answer, source, None if each.is_wildcard else each.host)

    def _on_answer(self, packet: bytes, source: Address) -> None:
        if search := self.searches.get(_ticket_of(packet)):
            search.on_answer(packet, source)

    def _seal(self, cipher: ChaCha20Poly1305, kind: bytes, ticket: bytes, body: Plaintext) -> bytes:
        return seal(cipher, kind, ticket, self.host.token()[:NONCE_SIZE], body)


class LanSearch:
    """Owns the questions for one peer until it is closed, and the addresses that have answered."""

    def __init__(
        self,
        lan: Lan,
        id: str,
        instance: bytes | None,
        on_found: Callable[[], None],
        *,
        delay: float,
        background: bool = False,
        is_needed: Callable[[], bool] = lambda: True,
    ) -> None:
        self.cipher, self.instance = cipher_for(id), instance or ANY_INSTANCE
        self.ticket = lan.host.token()[:TICKET_SIZE]
        self.found: dict[Address, bytes] = {}  # Each has the instance that answered.
        self._lan, self._on_found = lan, on_found
        self._background, self._is_needed = background, is_needed
        self._loop = asyncio.get_running_loop()
        self._timer = Timer(self._ask)
        lan.searches[self.ticket] = self
        self.hurry(delay)

    @property
    def problem(self) -> str:
        if self.found:
            return ""
        where = ", ".join(self._lan.interfaces)
        return f"nobody answered on the LAN ({where})" if where else "this machine is on no LAN"

    def hurry(self, delay: float) -> None:
        self._gap = FIRST_GAP
        self._timer.set(self._loop.time() + delay)

    def on_answer(self, packet: bytes, source: Address) -> None:
        if (answer := unseal(self.cipher, ANSWER, packet)) and answer.port:
            address = Address(source.host, answer.port)
            if self.found.get(address) != answer.instance and len(self.found) < MAX_FOUND:
                self.found[address] = answer.instance
                self._on_found()

    def close(self) -> None:
        self._timer.cancel()
        del self._lan.searches[self.ticket]

    def _ask(self) -> None:
        if len(self.found) == MAX_FOUND:  # Many must be stale, and the others will answer again.
            self.found.clear()
        if self._is_needed():
            self._lan.ask(self, background=self._background)
        self._timer.set(self._loop.time() + self._gap * (1 - self._lan.host.jitter() / 4))
        self._gap = min(2 * self._gap, LONGEST_BACKGROUND_GAP if self._background else LONGEST_GAP)
