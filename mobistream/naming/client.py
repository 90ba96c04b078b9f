"""Staying attached to one nameserver: publishing, watching, and coming back after a move."""

import asyncio
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from mobistream import log
from mobistream.core.addresses import Address, candidates
from mobistream.core.frames import Ping
from mobistream.core.liveness import Liveness, RoundTrip
from mobistream.core.wire import ProtocolError, printable
from mobistream.errors import describe
from mobistream.naming import messages as m
from mobistream.naming.holdoff import Holdoff
from mobistream.net.alarm import Alarm
from mobistream.net.dialler import Dialler
from mobistream.net.link import Link
from mobistream.net.presence import Presence
from mobistream.net.route import Route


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
        presence: Presence,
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
        self._presence = presence
        self._subscriber = subscriber
        self._routes = dict.fromkeys(map(Route, addresses), 0.0)
        self._reset_at: set[Route] = set()  # since we last held off
        self._link: Link | None = None
        self._liveness = Liveness(heartbeat, RoundTrip())
        self._alarm = Alarm(self._expire)
        self._dialler = Dialler(presence, self)
        self._holdoff = Holdoff(presence.host.jitter, self._dialler.restart)
        self._checking = self._closed = False
        self._complaint = ""
        self._dialler.update()

    @property
    def problem(self) -> str:
        """Why we are not attached."""
        otherwise = "it hung up, and may be too busy" if self._holdoff.crowded else "no answer"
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
            self._alarm.set(self._liveness.deadline)

    def hurry(self) -> None:
        self._holdoff.end()
        self._dialler.hurry()

    def check(self) -> None:
        """Another link broke, and finding its peer again may take this one."""
        if not self._holdoff.crowded:
            self._holdoff.end()
        if not self._checking:
            self._checking = True
            self.ask(Ping())

    def doubt(self) -> None:
        """Whatever silenced another link may have killed this one."""
        if not self._liveness.doubted:
            self._liveness.doubt()
            self._holdoff.end()
            self._dialler.restart()
            self._expire()

    def close(self) -> None:
        self._closed = True
        self._holdoff.cancel()
        self._alarm.cancel()
        self._dialler.update()
        if self._link:
            self._link.send([m.Withdraw()])
            self._link.finish()
            self._link = None

    # The dialler's goal

    def routes(self) -> Mapping[Route, float] | None:
        return self._routes if self.demand() else None

    def demand(self, route: Route | None = None) -> int:
        if self._closed or self._holdoff.active:
            return 0
        return self._link is None or self._liveness.doubted

    def is_urgent(self) -> bool:
        return True  # others may be waiting to find us

    async def connect(self, route: Route) -> Link:
        try:
            return await self._presence.dial(route.address, self.id, m.AS_ENDPOINT)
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
        self._holdoff.reset()
        self._liveness.heard(self._loop.time())
        self._alarm.set(self._liveness.deadline)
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
                self._holdoff.start()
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
            self._holdoff.widen()
            self._dialler.update()
            # Dials to its relay would add to the crowd. The next link brings the records afresh.
            for id, records in self.records.items():
                self.records[id] = tuple(dataclasses.replace(r, attached=False) for r in records)

    def _expire(self) -> None:
        if not self._link:
            return
        now, liveness = self._loop.time(), self._liveness
        was_doubted = liveness.doubted
        liveness.expire(now)
        if liveness.owes_ping:
            liveness.pinged(now)
            self._link.send([Ping()])
        if liveness.doubted and not was_doubted:
            (self._dialler.restart if self.attached else self._dialler.update)()
        self._alarm.set(liveness.deadline)
