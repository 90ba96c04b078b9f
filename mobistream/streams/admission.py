"""What becomes of an incoming link: it resumes a stream, starts one, or is refused."""

import asyncio
from typing import Any

from mobistream import log
from mobistream.discovery.directory import Directory
from mobistream.links.acceptor import Acceptor
from mobistream.links.instances import Origin
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.peers.candidates import Target
from mobistream.peers.driver import Driver
from mobistream.protocol.frames import Open, Refuse, Resume
from mobistream.protocol.reasons import Reason
from mobistream.settings import Settings
from mobistream.streams.quota import Quota
from mobistream.streams.server import Server
from mobistream.streams.services import Services
from mobistream.streams.stream import Stream
from mobistream.streams.table import Key, Table


class Admission:
    def __init__(
        self,
        links: LinkManager,
        directory: Directory,
        services: Services,
        table: Table,
        settings: Settings,
    ) -> None:
        self._links = links
        self._directory = directory
        self._services = services
        self._table = table
        self._quota = Quota(settings, table.budget)
        self._log_limiter = log.LogLimiter(asyncio.get_running_loop().time)
        self._accepted: dict[Driver, Server] = {}  # until the outcome is fixed

    def start(self) -> None:
        self._links.on_accepted = Acceptor(self._links.tasks, self._on_greeting).admit
        self._directory.consents = self._consents
        self._table.on_over = self._release

    def _on_greeting(self, link: Link, greeting: Any) -> None:
        if not isinstance(greeting, Open | Resume):
            link.send([Refuse(Reason.PROTOCOL_ERROR, "expected open or resume")])
            link.finish()
            return
        we_initiated = isinstance(greeting, Resume) and not greeting.from_initiator
        key = link.peer_id, greeting.stream, we_initiated
        if refusal := self._refusal(key, greeting):
            link.send([Refuse(refusal, self._detail(refusal, greeting))])
            link.finish()
        elif driver := self._table.drivers.get(key):
            driver.check_access()
            driver.accepted(link, greeting)
            link.attach(driver)
        elif isinstance(greeting, Open):
            server = self._services.servers[greeting.service]
            server.context.copy().run(self._accept, link, greeting, server)

    def _refusal(self, key: Key, greeting: Open | Resume) -> Reason | None:
        if isinstance(greeting, Resume):
            instance = greeting.to_instance
            if instance is not None and instance != self._links.instance:
                dead = self._links.host.is_dead(instance, self._links.instance)
                return Reason.RESTARTED if dead else Reason.WRONG_INSTANCE
        if driver := self._table.drivers.get(key):
            # A retried `open` may have been taken by two instances, and only one has the stream.
            tied_to = driver.session.terms.peer_instance
            return None if tied_to in (None, greeting.standing.instance) else Reason.UNKNOWN_STREAM
        if isinstance(greeting, Resume) or key in self._table.finished:
            return self._table.finished.get(key, Reason.UNKNOWN_STREAM)
        peer_id = key[0]
        if (server := self._services.servers.get(greeting.service)) is None:
            return Reason.NO_SERVICE
        if not server.allows(peer_id):
            if self._log_limiter.allows(peer_id):
                log.warning("peer refused", peer=peer_id, service=greeting.service)
            return Reason.NOT_ALLOWED
        return None if self._quota.admits(peer_id) else Reason.BUSY

    def _detail(self, refusal: Reason, greeting: Open | Resume) -> str:
        if refusal is Reason.WRONG_INSTANCE and isinstance(greeting, Resume):
            wanted, ours = (
                Origin.of(greeting.to_instance or b""),
                Origin.of(self._links.instance),
            )
            if greeting.service in self._services.servers and not wanted.shares_machine_with(ours):
                return "two machines hold one id"
        return repr(greeting.service) if refusal is Reason.NO_SERVICE else ""

    def _accept(self, link: Link, greeting: Open, server: Server) -> None:
        table = self._table
        target = Target(link.peer_id, greeting.standing.instance)
        terms = table.terms(greeting.stream, greeting.service, initiator=False, wrap=greeting.wrap)
        driver = table.add(target, terms, server.allows, window=self._quota.first_window(target.id))
        self._accepted[driver] = server
        self._quota.take(driver)
        driver.accepted(link, greeting)
        try:
            if not driver.session.over:
                stream = Stream(driver, server.factory())
                server.streams[stream] = None
                table.start(stream)
        except BaseException:
            driver.abort(Reason.HANDLER_FAILED)
            raise
        finally:
            link.attach(driver)

    def _release(self, driver: Driver, stream: Stream | None) -> None:
        """A stream that is over makes room for another."""
        if (server := self._accepted.pop(driver, None)) is None:
            return
        if stream:
            del server.streams[stream]
        inbox = driver.session.inbox
        if stream and inbox.has_input and not inbox.at_eof:
            self._links.tasks.start(self._quota.release_once_read(stream.transport))
        else:
            self._quota.release(driver)

    def _consents(self, peer_id: str) -> bool:
        servers = self._services.servers.values()
        if peer_id in self._directory.watched or any(each.allows(peer_id) for each in servers):
            return True
        if servers and self._log_limiter.allows(peer_id):
            log.warning("peer refused", peer=peer_id)
        return False
