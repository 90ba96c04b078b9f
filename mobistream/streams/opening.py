"""Opening a stream to a peer, and saying why if that fails."""

import asyncio
from dataclasses import dataclass
from math import inf

from mobistream.discovery.directory import Directory
from mobistream.errors import PeerRefused, PeerUnreachable
from mobistream.ids import Contact
from mobistream.links.manager import LinkManager
from mobistream.peers.candidates import Target
from mobistream.peers.driver import Driver
from mobistream.protocol.lifecycle import State
from mobistream.protocol.reasons import Loss, Reason
from mobistream.settings import Settings
from mobistream.streams.access import ANYONE
from mobistream.streams.stream import Stream
from mobistream.streams.table import Table
from mobistream.streams.unseen import UnseenLosses


@dataclass(frozen=True)
class Opening:
    own_id: str
    links: LinkManager
    directory: Directory
    table: Table
    unseen: UnseenLosses
    settings: Settings

    def check_findable(self, contact: Contact) -> None:
        if not (contact.address or contact.line or self.directory.clients):
            name = self.table.name_of(contact.id)
            raise PeerUnreachable(
                f"cannot find {name}: give its address as ID@HOST, or add a nameserver"
            )

    async def open(self, contact: Contact, service: str, protocol: asyncio.BaseProtocol) -> Stream:
        only_way = not (contact.address or self.directory.clients)
        line = contact.line and await self.table.lines.open(contact.line, required=only_way)
        target = Target(contact.id, service=service, address=contact.address, line=line)
        driver = self._add(target, service)
        session = driver.session
        try:
            driver.pump()
            await driver.until(lambda: session.state is not State.OPENING)
            if session.loss and not session.handshakes:
                raise self._error(driver, session.loss)
            stream = Stream(driver, protocol, self.unseen)
            self.table.start(stream)
            return stream
        except BaseException:
            driver.abort(Reason.ABORTED)
            raise

    def _add(self, target: Target, service: str) -> Driver:
        settings, timeout = self.settings, self.settings.open_timeout
        open_by = inf if timeout is None else asyncio.get_running_loop().time() + timeout
        stream_id = self.links.host.token()
        terms = self.table.terms(stream_id, service, initiator=True, wrap=settings.wrap)
        return self.table.add(target, terms, ANYONE, window=settings.window, open_by=open_by)

    def _error(self, driver: Driver, loss: Loss) -> OSError:
        what = f"{driver.session.terms.service!r} on {driver.peer.name}"
        if loss.reason is Reason.PATIENCE and not loss.by_peer:
            waited = f"{self.settings.open_timeout:g} s"
            return PeerUnreachable(f"could not reach {what} in {waited}: {driver.cause}")
        if loss.reason is Reason.SHUTDOWN and not loss.by_peer:
            return PeerUnreachable(f"could not reach {what}: {loss}")
        if loss.reason is Reason.NOT_ALLOWED:
            return PeerRefused(f"{what} does not allow our id, {self.own_id}", loss.reason)
        return PeerRefused(f"could not open {what}: {loss}", loss.reason)
