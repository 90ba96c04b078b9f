"""Links between replicas, over which one forwards an endpoint's `Relay` or `Accept` to another."""

import asyncio
import contextlib
from collections.abc import Sequence

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.links.link import Link
from mobistream.links.routes import Route
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Codec, ProtocolError, printable
from mobistream.protocol.message import message
from mobistream.system.host import Host
from nameserver.limits import Refusal
from nameserver.store import TOKEN_SIZE, Replica, Store

DIAL_TIMEOUT = 3.0


@message
class RelayFor(m.Relay):
    sender: str
    silence_ms: int  # how long the sender's streams may be silent

    def __post_init__(self) -> None:
        m.check_id(self.id)
        m.check_id(self.sender)


@message
class AcceptFor(m.Accept):
    sender: str

    def __post_init__(self) -> None:
        m.check_id(self.sender)


@message
class Joined:
    """Comes before `Spliced`: who is at the other end, and how long both may be silent."""

    id: str
    silence_ms: int


# The endpoints' messages, and these three.
CODEC = Codec(
    m.AS_NAMESERVER.hello, {**m.AS_NAMESERVER.messages, 64: RelayFor, 65: AcceptFor, 66: Joined}
)


class ReplicaLinks:
    def __init__(self, store: Store, host: Host, tls_context: TlsContext) -> None:
        self._store = store
        self._host = host
        self._tls_context = tls_context
        self._token = b""
        self._own_addresses: Sequence[Address] = ()
        self._failed_at: dict[Address, float] = {}
        self._log_limiter = log.LogLimiter(asyncio.get_running_loop().time)

    def introduce(self, id: str, addresses: Sequence[Address]) -> None:
        self._own_addresses = addresses
        self._token = self._store.introduce(id, addresses)

    def new_ticket(self) -> bytes:
        """A ticket starts with our token, as a load balancer may send its `Accept` elsewhere."""
        return self._token + self._host.token()[len(self._token) :]

    def issuer(self, ticket: bytes) -> Replica | None:
        return self._store.replicas().get(ticket[:TOKEN_SIZE])

    def sender(self, link: Link, first_frame: object) -> str:
        """The id that a link acts for. Only a replica may act for another id."""
        if not isinstance(first_frame, RelayFor | AcceptFor):
            return link.peer_id
        if all(replica.id != link.peer_id for replica in self._store.replicas().values()):
            raise Refusal("this id is not that of a replica")
        return first_frame.sender

    async def forward(self, replica: Replica, request: RelayFor | AcceptFor) -> tuple[Link, Joined]:
        """Return a link that carries the other end's data, or raise `Refusal`."""
        try:
            link = await self._dial(replica)
            with link.dropped_on_error():
                link.send([request])
                answer = await link.receive()
                if isinstance(answer, m.Denied):
                    raise Refusal(printable(answer.detail), printable(answer.code))
                if not isinstance(answer, Joined) or await link.receive() != m.Spliced():
                    raise ProtocolError("it did not splice")
                return link, answer
        except (OSError, ProtocolError) as error:
            raise Refusal(f"another replica failed: {describe(error)}") from None

    async def _dial(self, replica: Replica) -> Link:
        # An address that we have too, such as a container bridge's, would lead back here.
        addresses = [each for each in replica.addresses if each not in self._own_addresses]
        cause = "it has no address of its own: give each replica an --advertise"
        for address in sorted(addresses, key=lambda each: self._failed_at.get(each, 0.0)):
            try:
                async with asyncio.timeout(DIAL_TIMEOUT):
                    return await self._dial_at(Route(address), replica.id)
            except OSError as error:
                cause = describe(error)
                self._try_last(address)
        if self._log_limiter.allows(replica.id):
            log.warning("replica unreachable", addresses=list(map(str, addresses)), cause=cause)
        raise ConnectionError(cause)

    async def _dial_at(self, route: Route, id: str) -> Link:
        if route.name:
            *others, route = map(route.at, await self._host.resolve(route.name))
            for other in others:
                with contextlib.suppress(OSError):
                    return await self._dial_at(other, id)
        link = Link(self._tls_context, CODEC, expect=id, route=route)
        with link.dropped_on_error():
            await self._host.connect(route.address, link)
            await link.secured()
        return link

    def _try_last(self, address: Address) -> None:
        current = {each for other in self._store.replicas().values() for each in other.addresses}
        self._failed_at = {each: at for each, at in self._failed_at.items() if each in current}
        self._failed_at[address] = asyncio.get_running_loop().time()
