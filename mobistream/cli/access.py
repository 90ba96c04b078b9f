"""`serve`'s access list: which peer may use which service, and logging those that are refused."""

import logging
import re
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from mobistream import log
from mobistream.allowfile import AllowList, allow_file
from mobistream.config import Config, FleetNames, Home, is_nickname, without_suffix
from mobistream.files import Fault
from mobistream.fleet.roster import Roster
from mobistream.ids import ID_LENGTH
from mobistream.protocol.mux_frames import check_service, find_service

REFUSALS_A_MINUTE = 20
MAX_REMEMBERED = 4096  # Anyone can make new ids, and so could fill our memory.


class AllowEntry(NamedTuple):
    """A service of None means all. The peer is an id or, until it is looked up, a nickname."""

    service: str | None
    peer: str


def how_to_grant(members: FleetNames | None, source: str, target: str, service: str) -> str | None:
    """The cure for a refusal, if both ids are members."""
    if not (isinstance(members, Roster) and {source, target} <= members.members.keys()):
        return None
    if (member := members.members[source]).contested:
        return member.how_to_accept
    groups = " ".join(members.members[id].group for id in (source, target))
    return f"an administrator runs `mobistream fleet grant {groups} {service or 'SERVICE'}`"


class AccessList:
    """What `--allow` and the allow files grant, with nicknames as `config` has them now."""

    def __init__(
        self,
        services: Collection[str],
        given: Iterable[str],
        paths: Iterable[Path],
        members: FleetNames | None = None,
    ) -> None:
        self._members = members
        self._services = services
        self._given = list(map(self._parse_grant, given))
        self._files = list(map(allow_file, paths))
        self._config_file = Home().load_config()
        self.grants = AllowList([self._config_file, *self._files], self._parse_files)

    def check_services(self) -> None:
        """Check only `--allow`, as several `serve`s may share a file."""
        for grant in self._given:
            if grant.service and grant.service not in self._services:
                served = ", ".join(self._services)
                raise ValueError(f"--allow names {grant.service!r}, but only {served} is served")

    def allows(self, service: str, id: str) -> bool:
        return AllowEntry(service, id) in self.grants or AllowEntry(None, id) in self.grants

    def how_to_allow(self, service: str, peer: str, own_id: str) -> str:
        """`peer` is as the log has it: a member's name, or else an id."""
        id = (self._members and self._members.id_of(peer)) or peer
        if not id.isalnum():
            return "it was removed, and needs a new invitation"
        entry = f"{service}={id}" if service else id
        if cure := how_to_grant(self._members, id, own_id, service):
            return cure
        if self._files:
            return f"add the line `{entry}` to {self._files[0].path}"
        return f"restart with `--allow {entry}`"

    def _parse_files(self) -> tuple[set[AllowEntry], list[Fault]]:
        config = Config.parse(self._config_file)
        grants, faults = set(), list(config.faults)
        # This copy lacks the faults, which each error would repeat.
        nicknames = Config(config.peers, members=self._members)

        def add(grant: AllowEntry) -> None:
            grants.add(AllowEntry(grant.service, nicknames.contact(grant.peer).id))

        for grant in self._given:
            try:
                add(grant)
            except ValueError as error:
                faults.append(Fault(str(self._config_file.path), None, f"for --allow, {error}"))
        for file in self._files:
            faults += file.parse(lambda entry: add(self._parse_grant(entry)))
        return grants, faults

    def _parse_grant(self, text: str) -> AllowEntry:
        name, equals, peer = map(str.strip, text.partition("="))
        if "@" in name or not equals:  # Then any `=` is a serial line's.
            name, equals, peer = "", "", text.strip()
        if not peer or (equals and not name):
            raise ValueError(f"{text!r} is not [SERVICE=]PEER")
        service = self._as_served(check_service(name)) if equals else None
        if is_nickname(without_suffix(peer)):
            return AllowEntry(service, peer)
        if len(peer) < ID_LENGTH and not peer.isalnum():
            raise ValueError(f"{peer!r} is neither a nickname nor an id")
        if service is None:
            self._check_not_service(peer.partition("@")[2].strip())
        return AllowEntry(service, Config().contact(peer).id)

    def _check_not_service(self, where: str) -> None:
        """An address after an id is ignored, so `ID@ssh` would grant every service."""
        host = where.partition(":")[0]
        if re.fullmatch(r"[\w-]+", where) or self._as_served(host) in self._services:
            raise ValueError(
                f"'@{host}' looks like a service: write {host}=ID to grant that, "
                "or the id alone to grant every service"
            )

    def _as_served(self, service: str) -> str:
        return find_service(service, self._services) or service


class RefusalFilter(logging.Filter):
    """Passes the first refusal of each peer and service to the log, and adds how to allow it."""

    def __init__(self, access: AccessList, own_id: str) -> None:
        super().__init__()
        self._access, self._own_id = access, own_id
        self._logged: dict[tuple[str, str], None] = {}
        too_many = "too many peers refused, logging no more for up to a minute"
        self._limiter = log.LogLimiter(time.monotonic, REFUSALS_A_MINUTE, too_many)

    def forget(self) -> None:
        self._logged.clear()

    def filter(self, record: logging.LogRecord) -> bool:
        event = record.msg
        if not isinstance(event, log.Event) or event.name != "peer refused":
            return True
        refusal = str(event.fields.get("service", "")), str(event.fields["peer"])
        if refusal in self._logged or not self._limiter.allows(refusal[1]):
            return False
        self._logged[refusal] = None
        if len(self._logged) > MAX_REMEMBERED:
            del self._logged[next(iter(self._logged))]
        event.fields["to_allow"] = self._access.how_to_allow(*refusal, self._own_id)
        return True
