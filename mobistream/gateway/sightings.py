"""What the nameservers last saw of each member, for when they are down or have lost it."""

import contextlib
import json
from collections.abc import Mapping, Sequence

from mobistream.discovery.messages import Presence, Sighting
from mobistream.files import write_private
from mobistream.fleet.listing import sightings_of
from mobistream.protocol.codec import convert
from mobistream.system.host import cache_file

FOLDER = "members-1"  # The number is the format's version.


class LastSightings:
    """Owns one file in the cache folder. It is written when more than a time has changed."""

    def __init__(self, own_id: str) -> None:
        self._path = cache_file(FOLDER, own_id)
        self.by_id: dict[str, Sighting] = {}
        self._written: object = None
        with contextlib.suppress(OSError, ValueError, TypeError):
            for id, at, services, version in json.loads(self._path.read_bytes()):
                self.by_id[id] = convert(Sighting, (at, tuple(services), version))

    def update(self, presences: Mapping[str, Sequence[Presence]]) -> None:
        for id, said in presences.items():
            if latest := next(iter(sightings_of(said)), None):
                # A member whose `serve` is down may be online with another program.
                services = latest.services or self.by_id.get(id, latest).services
                self.by_id[id] = Sighting(latest.at, services, latest.version)
        online = {id for id, said in presences.items() if any(each.online for each in said)}
        rows = [(id, each.at, each.services, each.version) for id, each in self.by_id.items()]
        if self._written != (gist := (online, [row[2:] for row in rows])):
            self._written = gist
            with contextlib.suppress(OSError):
                write_private(self._path, json.dumps(rows).encode(), replace=True, durable=False)
