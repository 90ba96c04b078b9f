"""The members' known-hosts file, in which a host key belongs to an id and not to a name.

ssh files each key under a host name. So a comment, `# HOST is ID`, notes whose keys those are, and
`connect` exchanges them when the name leads to another id.

Other logins append to the file at any time, and take no lock. Replacing it would lose their keys,
so it is only appended to, and a line is deleted by overwriting its first byte with `#`.
"""

import base64
import hmac
import re
from collections.abc import Iterator
from pathlib import Path

from mobistream.config import Home
from mobistream.system import locks

SSH_PORT = 22
_OWNER = re.compile(rb"(?m)^# (\S+) is (\w+)\s*$")
_ENTRY = re.compile(rb"(?m)^(?P<host>[^#@\s]\S*)[ \t]+(?P<key>\S+[ \t]+\S+)")
_HASHED = re.compile(rb"\|1\|([A-Za-z0-9+/]{27}=)\|(\S+)")


def file_of(home: Home) -> Path:
    return home.path.absolute() / "known_hosts"


def assign(path: Path, name: str, port: int, id: str) -> None:
    """Give `name` the host keys that `id` has shown under any name, in place of another id's."""
    host = (name if port == SSH_PORT else f"[{name}]:{port}").lower().encode()
    owner = id.encode()
    with path.open("ab", buffering=0) as end, path.open("r+b", buffering=0) as file:
        locks.lock(file)
        content = file.read()
        owners = dict(_OWNER.findall(content))
        if (former := owners.get(host)) == owner:
            return
        lines = [b""] if content and not content.endswith(b"\n") else []
        if former:
            for entry in _entries(content, [host]):
                lines.append(b"%s %s" % (former, entry["key"]))  # It may get another name.
                file.seek(entry.start())
                file.write(b"#")
        aliases = [owner, *(each for each in owners if owners[each] == owner)]
        keys = {entry["key"] for entry in _entries(content, aliases)}
        lines += [b"%s %s" % (host, key) for key in sorted(keys)]
        end.write(b"\n".join([*lines, b"# %s is %s\n" % (host, owner)]))


def _entries(content: bytes, hosts: list[bytes]) -> Iterator[re.Match[bytes]]:
    for entry in _ENTRY.finditer(content):
        if any(_is_host(entry["host"], host) for host in hosts):
            yield entry


def _is_host(field: bytes, host: bytes) -> bool:
    if hashed := _HASHED.fullmatch(field):  # HashKnownHosts writes this form.
        return base64.b64encode(hmac.digest(base64.b64decode(hashed[1]), host, "sha1")) == hashed[2]
    return field == host
