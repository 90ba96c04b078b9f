"""Reading a Redis URL. No error quotes it: a mistyped password can end up in any part."""

import re
import ssl
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from mobistream.errors import ConfigError, describe
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import printable

SCHEMES = "redis", "rediss", "redis+sentinel", "rediss+sentinel"
REDIS_PORT, SENTINEL_PORT = 6379, 26379
TLS_OPTIONS = "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"
SENTINEL_OPTIONS = "sentinel_username", "sentinel_password"


@dataclass(frozen=True)
class Login:
    username: str | None
    password: str | None = field(repr=False)


@dataclass(frozen=True)
class Location:
    addresses: tuple[Address, ...]  # the server's, or with `master`, those of the Sentinels
    master: str | None
    database: int
    tls: dict[str, str] | None
    login: Login
    sentinel_login: Login

    @classmethod
    def parse(cls, url: str) -> Self:
        scheme = url.strip().partition(":")[0].lower()
        tls, sentinel = scheme.startswith("rediss"), scheme.endswith("+sentinel")
        known = (TLS_OPTIONS if tls else ()) + (SENTINEL_OPTIONS if sentinel else ())
        try:
            parts = urlsplit(url.strip())
            hosts = parts.netloc.rpartition("@")[2].split(",")
            port = SENTINEL_PORT if sentinel else REDIS_PORT
            addresses = tuple(Address.parse(host, port) for host in hosts)
        except ValueError:
            raise _malformed(scheme) from None
        path = re.fullmatch(r"(?:/(?P<master>[\w.-]+))??(?:/(?P<db>[0-9]{1,9}))?/?", parts.path)
        if (
            scheme not in SCHEMES
            or "#" in url
            or not all(address.host and address.port for address in addresses)
            or not path
            or bool(path["master"]) != sentinel
            or (len(addresses) > 1 and not sentinel)
        ):
            raise _malformed(scheme)
        pairs = (pair.partition("=") for pair in parts.query.split("&") if pair)
        options = {name.lower(): unquote(value) for name, _, value in pairs}
        if not all(name in known and value for name, value in options.items()):
            raise ConfigError(f"a {scheme}:// URL takes {_listed(known)} after a '?'")
        files = {name: options[name] for name in TLS_OPTIONS if name in options}
        _check_files(files)
        return cls(
            addresses,
            path["master"],
            int(path["db"] or 0),
            files if tls else None,
            Login(unquote(parts.username or "") or None, unquote(parts.password or "") or None),
            Login(*map(options.get, SENTINEL_OPTIONS)),
        )

    def explain(self, error: BaseException) -> str:
        """An error without our passwords. A server repeats a command that it does not know."""
        text = describe(error).partition(", with args beginning")[0]
        for password in filter(None, [self.login.password, self.sentinel_login.password]):
            text = text.replace(password, "***")
        return printable(text)


def _malformed(scheme: str) -> ConfigError:
    where = "HOST[:PORT],.../MASTER" if scheme.endswith("+sentinel") else "HOST[:PORT]"
    return ConfigError(
        f"the store's URL is malformed: expected {scheme if scheme in SCHEMES else 'redis'}://"
        f"[[USER]:PASSWORD@]{where}[/DB], with any / ? # [ ] in the password percent-encoded"
    )


def _listed(options: tuple[str, ...]) -> str:
    return f"only values for {', '.join(options)}" if options else "no options"


def _check_files(files: dict[str, str]) -> None:
    """Unlike an outage, a wrong path won't heal, so it stops the daemon from starting."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authorities, certificate, key = map(files.get, TLS_OPTIONS)
    try:
        what = "ssl_ca_certs"
        if authorities:
            context.load_verify_locations(authorities)
        what = "ssl_certfile and ssl_keyfile"
        if certificate or key:
            context.load_cert_chain(certificate or "", key, password="")
    except OSError as error:
        cause = error.strerror if isinstance(error, ssl.SSLError) else describe(error)
        raise ConfigError(f"the store's {what} can't be loaded: {cause}") from None
