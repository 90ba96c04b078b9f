"""The user's config folder, and the nicknames and local addresses that users write.

Beside the identity is the file `config`. It has one entry a line, and `#` starts a comment:

    version 1
    peer NAME ID[@HOST[:PORT]]
    peer NAME ID@[HOST[:PORT],]serial://DEVICE[?baud=N]
    nameserver ID@HOST[:PORT]
    service NAME TARGET
    forward PEER LOCAL=SERVICE [any-user]
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import platformdirs

from mobistream.errors import ConfigError
from mobistream.files import EntryFile, Fault, encode, entry_of, write_private
from mobistream.identity import Identity
from mobistream.ids import KEY_SIZE, Contact, id_of, short
from mobistream.log import redacted
from mobistream.protocol.addresses import LOOPBACK, Address, UdpAddress
from mobistream.protocol.mux_frames import MAX_SERVICES, check_service, find_service
from mobistream.system import locks

FORMAT = 1
_ANY_ID = id_of(bytes(KEY_SIZE))
FLEET_SUFFIX = ".fleet"  # ssh needs it after a name, and everything else accepts it.
# A nickname is much shorter than an id, so that a mistyped id is never taken for a nickname.
_NICKNAME = re.compile(r"\w[\w.-]{0,31}")
# People also write the = that `serve` takes, and a path may have spaces.
_SERVICE = re.compile(r"\S+\s+([^\s=]+)(?:\s*=\s*|\s+)(.+)")
_FORWARD = re.compile(r"(?i)\S+\s+(\S+)\s+(.+?)(\s+(?:--)?any-user)?")

UDP = "udp:"
DEFAULT_PORTS = {"tcp": None, "udp": None, "http": 80, "https": 443}
_QUOTED = re.compile(r"""(?s)(["'])(.*)\1""")
_URL = re.compile(r"(?s)([a-zA-Z][a-zA-Z0-9+.-]*)://(.*)")
_PATH = re.compile(r"(?s)(?!//[^/]*:)(?i:unix:(?://)?)?((?:\.{0,2}|~[\w.-]*)/.*)")
# Without ./ before it, a path must not look like an address, as 80/udp and example.com/app do.
_BARE_PATH = re.compile(r"(?s)[\w.][\w. +-]*/.+")
_LIKE_AN_ADDRESS = re.compile(
    r"(?si)(?!.*\.sock$)([0-9]+|localhost|[\w-]+\.[\w.-]+)/.*|[^/]*/[0-9]+"
)


class FleetNames(Protocol):
    """A fleet's names and grants, which may change at any time."""

    def id_of(self, name: str) -> str | None: ...

    def name_of(self, id: str) -> str | None: ...

    def former_name_of(self, id: str) -> str | None: ...

    def was_removed(self, id: str) -> bool: ...

    def nameservers(self, configured: Iterable[Contact]) -> list[Contact]: ...

    def allows(self, source: str, target: str, service: str) -> bool: ...


@dataclass(frozen=True)
class Forward:
    """A local address at which `serve` makes a peer's service appear."""

    peer: str
    local: str
    service: str
    any_user: bool = False

    @classmethod
    def parse(cls, peer: str, route: str, any_user: bool) -> "Forward":
        """The peer may be a member that has yet to join, so only its form is checked."""
        name, at, where = peer.strip().partition("@")
        Contact.parse((_ANY_ID if is_nickname(without_suffix(name)) else name) + at + where)
        local, service = parse_route(route)
        local = plain_place(local)
        if isinstance(place := parse_place(local), Address) and not place.port:
            raise ValueError("a forward in the config needs a port of its own, and not 0")
        return cls(peer.strip(), local, check_service(service), any_user)

    @property
    def place(self) -> Address | str:
        return parse_place(self.local)

    def __str__(self) -> str:
        return f"{self.peer} {self.local}={self.service}{' any-user' * self.any_user}"


@dataclass
class Config:
    """Owns the names that peers go by, the nameservers, the services and the forwards.

    A nickname goes before a fleet member's name. A nameserver is listed once for each address.
    """

    peers: dict[str, Contact] = field(default_factory=dict)
    nameservers: list[Contact] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    services: dict[str, str] = field(default_factory=dict)
    members: FleetNames | None = None
    forwards: list[Forward] = field(default_factory=list)
    # A fleet's roster changes the file's nameservers, unless others were chosen and this is None.
    configured: list[Contact] | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, file: EntryFile) -> "Config":
        config = cls()
        config.faults = file.parse(config._add_entry)
        config.configured = list(config.nameservers)
        return config

    def choose_nameservers(self, nameservers: Iterable[Contact]) -> None:
        """Use these, whatever the file or the fleet says."""
        self.nameservers, self.configured = list(nameservers), None

    def use_fleet(self, members: FleetNames | None) -> "Config":
        """Take a fleet's names, and its nameservers as they are now."""
        self.members = members
        if members and self.configured is not None:
            self.nameservers = members.nameservers(self.configured)
        return self

    def usable(self) -> "Config":
        """Raise `ConfigError` if the whole file is ignored, as when it can't be opened."""
        for fault in self.faults:
            if fault.whole_file:
                raise ConfigError(str(fault))
        return self

    def contact(self, peer: str) -> Contact:
        """Read a nickname, a member's name or an id, each with an optional `@host[:port]`."""
        name, at, where = peer.partition("@")
        name = self.plain_name(name)
        if (known := self.nickname(name)) and not at:
            return known
        if id := known.id if known else self.members and self.members.id_of(name):
            return Contact.parse(id + at + where)
        if is_nickname(name) and not at:
            unknown = (
                f"{name!r} is no member, nickname or id: see `mobistream fleet list`"
                if self.members
                else f"{name!r} is neither a known nickname nor an id: "
                f"add it with `mobistream peer add {name} ID`"
            )
            if self.faults:
                raise ConfigError(f"{unknown}, or mend {self.faults[0]}")
            raise ValueError(unknown)
        return Contact.parse(name + at + where)

    def plain_name(self, name: str) -> str:
        """A name as typed, in lower case, and without `.fleet` unless a nickname ends in that."""
        name = name.strip().lower()
        return name if name in self.peers else without_suffix(name)

    def name_of(self, id: str) -> str:
        """What to call `id` in a message."""
        member = self.members.name_of(id) if self.members else None
        otherwise = member if member and not self.nickname(member) else short(id)
        nicknames = (name for name, peer in self.peers.items() if peer.id == id)
        return next(filter(self.nickname, nicknames), otherwise)

    def nickname(self, name: str) -> Contact | None:
        """A nickname that repeats a fleet's name ends with its member, so that a spare gets it."""
        peer, members = self.peers.get(name), self.members
        if peer and members and members.was_removed(peer.id):
            return None if members.id_of(name) or members.former_name_of(peer.id) == name else peer
        return peer

    def _add_entry(self, entry: str) -> None:
        kind, *words = entry.split()
        match kind.lower(), words:
            case "peer", [name, peer]:
                name, contact = check_nickname(name), Contact.parse(peer)
                if self.peers.setdefault(name, contact) != contact:
                    raise ValueError(f"the nickname {name!r} is taken by an earlier line")
            case "nameserver", [nameserver]:
                self.nameservers.append(Contact.parse_nameserver(nameserver))
            case "service", _ if service := _SERVICE.fullmatch(entry):
                self.add_service(*service.groups())
            case "forward", _ if forward := _forward_of(entry):
                if any(each.place == forward.place and each != forward for each in self.forwards):
                    raise ValueError(f"{forward.local} leads elsewhere on an earlier line")
                self.forwards += [forward] * (forward not in self.forwards)
            case _:
                raise ValueError(
                    "expected `peer NAME ID[@HOST]`, `nameserver ID@HOST`, `service NAME TARGET` "
                    "or `forward PEER LOCAL=SERVICE`"
                )

    def add_service(self, name: str, target: str) -> None:
        parse_target(target := plain_place(target))
        known = find_service(name, self.services)
        if known and self.services[known] != target:
            raise ValueError(f"the service {known!r} has another target on an earlier line")
        if not known and len(self.services) >= MAX_SERVICES:
            raise ValueError(f"one `serve` offers at most {MAX_SERVICES} services")
        self.services[known or check_service(name)] = target


def without_suffix(name: str) -> str:
    return name.strip().lower().removesuffix(FLEET_SUFFIX)


def is_nickname(text: str) -> bool:
    return bool(_NICKNAME.fullmatch(text.strip().lower()))


def check_nickname(name: str) -> str:
    if not is_nickname(name):
        raise ValueError(f"{name!r} is no nickname: use up to 32 letters, digits, '.', '_' and '-'")
    return name.strip().lower()


def parse_route(text: str) -> tuple[str, str]:
    local, _, service = map(str.strip, text.rpartition("="))
    if not (local and service):
        raise ValueError(f"{text!r} is not LOCAL=SERVICE, such as 8080=web")
    return local, service


def parse_place(text: str) -> Address | str:
    """Read `[udp:][HOST:]PORT`, on loopback unless it names a host, or a path with a `/`."""
    if "/" in (text := plain_place(text)):
        return os.path.expanduser(text)
    if text.startswith(UDP):
        address = Address.parse_local(text.removeprefix(UDP), default_host=LOOPBACK)
        return UdpAddress(address.host, address.port)
    return Address.parse_local(text, default_host=LOOPBACK)


def parse_target(text: str) -> Address | str:
    place = parse_place(text)
    if isinstance(place, Address) and not place.port:
        raise ValueError(f"{text!r} is no target: port 0 can't be connected to")
    return place


def plain_place(text: str) -> str:
    """Give the `[udp:][HOST:]PORT` or path in `text`, without quotes, a scheme or a `/tcp`."""
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[2].strip()
    shown = repr(*redacted([text]))
    if path := _PATH.fullmatch(text):
        return path[1]
    if url := _URL.fullmatch(text):
        scheme, address = url[1].lower(), url[2].removesuffix("/")
        if scheme not in DEFAULT_PORTS:
            raise ValueError(
                f"{shown} is no TCP or UDP address: give [udp:][HOST:]PORT, or a socket's path"
            )
        if not address or re.search("[/?#@]", address):
            raise ValueError(f"{shown} must have only HOST:PORT after {scheme}://")
        parsed = Address.parse_local(address, DEFAULT_PORTS[scheme], default_host=LOOPBACK)
        return UDP * (scheme == "udp") + str(parsed)
    if _BARE_PATH.fullmatch(text) and not _LIKE_AN_ADDRESS.fullmatch(text):
        return text
    address, _, protocol = re.sub("(?i)^(tcp|udp): *", "", text).partition("/")
    protocols = {protocol.lower(), *re.findall("^(tcp|udp):", text.lower())} - {""}
    if protocols in (set(), {"tcp"}, {"udp"}) and re.fullmatch(r"[0-9]+|[^@]*:[^@]*", address):
        return UDP * ("udp" in protocols) + address
    name = text if re.fullmatch(r"[\w.-]{1,40}", text) else "NAME"
    raise ValueError(f"{shown} is neither [HOST:]PORT nor a socket's path, such as ./{name}")


def _fields_of(line: str) -> list[str]:
    return entry_of(line).lower().replace("@", " ").replace("=", " ").split()


def _nameserver_of(line: str) -> Contact | None:
    try:
        _, nameserver = entry_of(line).split()
        return Contact.parse_nameserver(nameserver)
    except ValueError:
        return None


def _forward_of(entry: str) -> Forward | None:
    found = _FORWARD.fullmatch(entry)
    return Forward.parse(found[1], found[2], bool(found[3])) if found else None


def _forwards(place: Address | str, line: str) -> bool:
    with contextlib.suppress(ValueError):
        forward = _fields_of(line)[:1] == ["forward"] and _forward_of(entry_of(line))
        return bool(forward and forward.place == place)
    return False


def _storable(place: str) -> str:
    if isinstance(path := parse_target(place := plain_place(place)), str):
        place = os.path.abspath(path)  # `serve` may run in another folder.
    if "#" in place or not place.isprintable():
        raise ValueError(f"{place!r} can't stand in the config: it has a # or a control code")
    return place


def _replace(entries: list[str], entry: str) -> None:
    """Put `entry` in the place of `entries`, keeping their comments."""
    comments = [line[line.index("#") :] for line in entries if "#" in line]
    entries[:] = ["  ".join([entry, *comments])]


class Home:
    """The config folder. It owns the files in it, and keeps none of their content in memory."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        chosen = path or os.environ.get("MOBISTREAM_HOME")
        self.path = Path(chosen or platformdirs.user_config_dir("mobistream")).expanduser()
        self.config_file = self.path / "config"
        self.identity_file = self.path / "identity"
        self.roster_file = self.path / "roster"

    def identity(self) -> Identity:
        """Load the identity, making it on first use."""
        if not self.identity_file.exists():
            with contextlib.suppress(FileExistsError):  # Another process was quicker.
                Identity.generate().save(self.identity_file)
        return Identity.load(self.identity_file)

    def load_config(self) -> EntryFile:
        return EntryFile(self.config_file, FORMAT, optional=True)

    def stored_config(self) -> Config:
        """The file's readable lines. Nothing is logged or raised for the others."""
        return Config.parse(self.load_config())

    def config(self) -> Config:
        """What an endpoint uses. Broken lines are logged, and an unusable file is an error."""
        config = self.stored_config().usable()
        for fault in config.faults:
            fault.log()
        return self.overridden(config)

    def overridden(self, config: Config) -> Config:
        """Replace its nameservers with `MOBISTREAM_NAMESERVER`, if that is set."""
        if (override := os.environ.get("MOBISTREAM_NAMESERVER")) is not None:
            try:
                entries = filter(str.strip, override.split(","))
                config.choose_nameservers(map(Contact.parse_nameserver, entries))
            except ValueError as error:
                raise ValueError(f"MOBISTREAM_NAMESERVER: {error}") from None
        return config

    def add_peer(self, name: str, peer: Contact) -> None:
        """A nickname may change its address, but not its key: allow lists trust it."""
        name = check_nickname(self.stored_config().plain_name(name))
        with self._editing("peer", name) as entries:
            if any(entry[2:3] != [peer.id] for entry in map(_fields_of, entries)):
                raise ValueError(
                    f"{name!r} already stands for another id: "
                    f"to replace it, run `mobistream peer remove {name}` first"
                )
            _replace(entries, f"peer {name} {peer}")

    def remove_peer(self, name: str) -> None:
        self._remove("peer", self.stored_config().plain_name(name))

    def add_nameserver(self, nameserver: Contact) -> None:
        """Add an address, and keep the nameserver's other addresses."""
        with self._editing("nameserver", nameserver.id) as entries:
            if nameserver not in map(_nameserver_of, entries):
                entries.append(f"nameserver {nameserver}")

    def remove_nameserver(self, text: str) -> None:
        """Remove one address, given as `ID@HOST[:PORT]`, or all those of an id."""
        if "@" not in text:
            self._remove("nameserver", text.strip().lower())
            return
        nameserver = Contact.parse_nameserver(text)
        with self._editing("nameserver", nameserver.id) as entries:
            if nameserver not in map(_nameserver_of, entries):
                raise ValueError(f"there is no nameserver '{nameserver}' in {self.config_file}")
            entries[:] = [line for line in entries if _nameserver_of(line) != nameserver]

    def add_service(self, name: str, target: str) -> None:
        """Add a service, or change its target."""
        name, target = name.strip(), _storable(target)
        with self._editing("service", name.lower()) as entries:
            others = self.stored_config().services
            others = {each: at for each, at in others.items() if each.lower() != name.lower()}
            Config(services=others).add_service(name, target)
            _replace(entries, f"service {name} {target}")

    def remove_service(self, name: str) -> None:
        self._remove("service", name.strip().lower())

    def add_forward(self, forward: Forward) -> None:
        """Add a forward, or change where its local address leads."""
        forward = replace(forward, local=_storable(forward.local))
        with self._editing_lines(functools.partial(_forwards, forward.place)) as entries:
            _replace(entries, f"forward {forward}")

    def remove_forward(self, local: str) -> None:
        place = parse_place(_storable(local))
        with self._editing_lines(functools.partial(_forwards, place)) as entries:
            if not entries:
                raise ValueError(f"there is no forward at {place} in {self.config_file}")
            entries.clear()

    def _remove(self, kind: str, key: str) -> None:
        with self._editing(kind, key) as entries:
            if not entries:
                raise ValueError(f"there is no {kind} {key!r} in {self.config_file}")
            entries.clear()

    def _editing(self, kind: str, key: str) -> contextlib.AbstractContextManager[list[str]]:
        """Broken lines with that key are included, so that a command can replace them."""
        return self._editing_lines(lambda line: _fields_of(line)[:2] == [kind, key])

    @contextlib.contextmanager
    def _editing_lines(self, is_entry: Callable[[str], bool]) -> Iterator[list[str]]:
        """Yield one entry's lines as a list, and save it as edited. Other lines stay as typed."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locks.exclusive(self.path):
            file = self.load_config()
            Config.parse(file).usable()
            lines = file.lines or [f"version {FORMAT}"]
            place = next((n for n, line in enumerate(lines) if is_entry(line)), len(lines))
            entries = list(filter(is_entry, lines))
            yield entries
            lines[place:] = [*entries, *(line for line in lines[place:] if not is_entry(line))]
            write_private(self.config_file, encode(lines), replace=True)
