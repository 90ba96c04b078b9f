"""Staying attached to one nameserver: publishing, watching, and coming back after a move."""

import asyncio
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.discovery.backoff import JitteredBackoff
from mobistream.errors import describe
from mobistream.links.dialler import Dialler
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route
from mobistream.links.tasks import Timer
from mobistream.protocol.addresses import Address, candidates
from mobistream.protocol.codec import ProtocolError, printable
from mobistream.protocol.frames import Ping
from mobistream.protocol.liveness import Liveness, RoundTrip


class Subscriber(Protocol):
    """What a client works for."""

    @property
    def watched(self) -> Collection[str]: ...

    def publication(self) -> m.Publish: ...

    def on_records(self, id: str) -> None: ...

    def on_incoming(self, client: "Client", incoming: m.Incoming) -> None: ...


class Client:
    def __init__(
        self,
        links: LinkManager,
        id: str,
        addresses: Sequence[Address],
        heartbeat: float,
        subscriber: Subscriber,
    ) -> None:
        self.id = id
        self.address = ",".join(map(str, addresses))  # for people
        self.reached_at: Address | None = None
        self.records: dict[str, tuple[m.Record, ...]] = {}  # kept through outages
        self.attached = False
        self.refused = False  # the last that it said to us
        self._loop = asyncio.get_running_loop()
        self._links = links
        self._subscriber = subscriber
        self._routes = dict.fromkeys(map(Route, addresses), 0.0)
        self._reset_at: set[Route] = set()  # since we last held off
        self._link: Link | None = None
        self._liveness = Liveness(heartbeat, RoundTrip())
        self._timer = Timer(self._expire)
        self._dialler = Dialler(links, self)
        self._backoff = JitteredBackoff(links.host.jitter, self._dialler.restart)
        self._checking = self._closed = False
        self._complaint = ""
        self._dialler.update()

    @property
    def problem(self) -> str:
        """Why we are not attached."""
        otherwise = "it hung up, and may be too busy" if self._backoff.crowded else "no answer"
        return self._complaint or "; ".join(self._dialler.report()) or otherwise

    def send(self, frame: object) -> None:
        """Without a link this does nothing, as the next link starts by saying everything."""
        if self._link:
            self._link.send([frame])

    def ask(self, *frames: object) -> None:
        """Send frames that the nameserver answers."""
        if self._link:
            self._link.send(frames)
            self._liveness.asked(self._loop.time())
            self._timer.set(self._liveness.deadline)

    def hurry(self) -> None:
        self._backoff.end()
        self._dialler.hurry()

    def check(self) -> None:
        """Another link broke, and finding its peer again may take this one."""
        if not self._backoff.crowded:
            self._backoff.end()
        if not self._checking:
            self._checking = True
            self.ask(Ping())

    def probe(self) -> None:
        """Whatever silenced another link may have killed this one."""
        if not self._liveness.probing:
            self._liveness.probe()
            self._backoff.end()
            self._dialler.restart()
            self._expire()

    def close(self) -> None:
        self._closed = True
        self._backoff.cancel()
        self._timer.cancel()
        self._dialler.update()
        if self._link:
            self._link.send([m.Withdraw()])
            self._link.finish()
            self._link = None

    # The dialler's goal

    def routes(self) -> Mapping[Route, float] | None:
        """A link counts only once it is answered, or each refusal would start a new round."""
        return self._routes if self._wants_link or (self._link and not self.attached) else None

    def wants(self, route: Route) -> bool:
        return self._wants_link

    @property
    def _wants_link(self) -> bool:
        if self._closed or self._backoff.active:
            return False
        return self._link is None or self._liveness.probing

    def is_urgent(self) -> bool:
        return True  # others may be waiting to find us

    async def connect(self, route: Route) -> Link:
        try:
            return await self._links.dial(route.address, self.id, m.AS_ENDPOINT)
        except ConnectionResetError:
            # Holding off ends every dial, so one bad address must not cause it.
            self._reset_at.add(route)
            if len(self._reset_at) >= len(self._routes):
                self._reset_at.clear()
                self._turned_away()
            raise

    def use(self, link: Link, route: Route) -> None:
        if self._link:
            self._link.drop()
        self._link, self.reached_at = link, route.address
        self._liveness = Liveness(self._liveness.heartbeat, RoundTrip.first(link.round_trip))
        self.ask(self._subscriber.publication(), *map(m.Watch, self._subscriber.watched))
        link.attach(self)

    # The link's owner

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        self._checking = False
        self._backoff.reset()
        self._liveness.heard(self._loop.time())
        self._timer.set(self._liveness.deadline)
        self._dialler.update()
        for frame in frames:
            match frame:
                case m.Published() if not self.attached:
                    log.info("nameserver reached", nameserver=self.address)
                    self.attached, self.refused, self._complaint = True, False, ""
                case m.Records(id, records) if id in self._subscriber.watched:
                    self.records[id] = tuple(
                        dataclasses.replace(r, addresses=candidates(r.addresses, link.remote))
                        for r in records[: m.MAX_INSTANCES]
                    )
                    self._subscriber.on_records(id)
                case m.Incoming() if link.room:
                    self._subscriber.on_incoming(self, frame)
                case m.Denied(detail):
                    self.attached = False  # so that it is reported, and the retries slow down
                    link.fail(ConnectionRefusedError(f"it refused us: {printable(detail)}"))
                    if not self.refused:
                        self.refused = True
                        for id in list(self._subscriber.watched):
                            self._subscriber.on_records(id)
                    return

    def on_room(self, link: Link) -> None:
        pass

    def on_broken(self, link: Link, error: Exception) -> None:
        self._link, complaint = None, describe(error)
        self._liveness = Liveness(self._liveness.heartbeat, RoundTrip())
        if self.attached:
            log.info("nameserver lost", nameserver=self.address, cause=complaint)
            self._dialler.restart()
            if not self._checking:  # or a stream may be waiting for it
                self._backoff.start()
        elif isinstance(error, ConnectionResetError):
            self._turned_away()
        elif complaint != self._complaint:
            if isinstance(error, ConnectionRefusedError | ProtocolError):  # not just the network
                log.warning("nameserver unusable", nameserver=self.address, cause=complaint)
            self._complaint = complaint
        self.attached = False
        self._dialler.update()

    def _turned_away(self) -> None:
        if not self._closed:
            self._backoff.widen()
            self._dialler.update()
            # Dials to its relay would add to the crowd. The next link brings the records afresh.
            for id, records in self.records.items():
                self.records[id] = tuple(dataclasses.replace(r, attached=False) for r in records)

    def _expire(self) -> None:
        if not self._link:
            return
        now, liveness = self._loop.time(), self._liveness
        was_probing = liveness.probing
        liveness.expire(now)
        if liveness.owes_ping:
            liveness.pinged(now)
            self._link.send([Ping()])
        if liveness.probing and not was_probing:
            (self._dialler.restart if self.attached else self._dialler.update)()
        self._timer.set(liveness.deadline)
