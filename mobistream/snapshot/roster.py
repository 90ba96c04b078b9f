"""Who is in a group, and errors that name one of them."""

from collections.abc import Iterable

from mobistream.endpoint import Endpoint
from mobistream.ids import short
from mobistream.protocol.frames import check_service
from mobistream.snapshot.frames import MAX_MEMBERS, Fault


class GroupError(ConnectionError):
    """Something failed on account of the member whose id is `member`."""

    def __init__(self, message: str, member: str) -> None:
        super().__init__(message)
        self.member = member

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.member)


class Roster:
    def __init__(self, endpoint: Endpoint, name: str, members: Iterable[str]) -> None:
        if isinstance(members, str | bytes):
            raise TypeError("members takes a collection of peers such as ['robot'], not a string")
        self.name = check_service(name)
        self._config = endpoint.config
        contacts = dict.fromkeys(map(self._config.contact, map(_text, members)))
        self.others = [contact for contact in contacts if contact.id != endpoint.id]
        self.ids = tuple(sorted({endpoint.id, *(contact.id for contact in contacts)}))
        if len(self.ids) > MAX_MEMBERS:
            raise ValueError(f"a group has at most {MAX_MEMBERS} members, not {len(self.ids)}")

    def id_of(self, peer: str) -> str:
        if (id := self._config.contact(_text(peer)).id) not in self.ids:
            raise ValueError(f"{self._describe(id)} is no member of the group {self.name!r}")
        return id

    def error(self, fault: Fault) -> GroupError:
        who = self._describe(fault.member)
        return GroupError(f"group {self.name!r}: {who} {fault.cause}", fault.member)

    def _describe(self, id: str) -> str:
        name = self._config.name_of(id)
        return id if name == short(id) else f"{name} ({id})"


def _text(peer: object) -> str:
    if not isinstance(peer, str):
        raise TypeError(f"a member is a nickname, an id or ID@HOST, not {type(peer).__name__}")
    return peer
