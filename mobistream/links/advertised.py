"""The outside addresses that lead to an endpoint, as through a router's or container's port."""

import asyncio
import os
from collections.abc import Callable, Sequence

from mobistream import log
from mobistream.errors import describe
from mobistream.protocol.addresses import MAX_CANDIDATES, Address, candidates
from mobistream.system.host import Host

LOOK_UP_EVERY, RETRY_AFTER = 60.0, 5.0


class Advertised:
    """Others dial only IP addresses on our word, so we look names up ourselves."""

    def __init__(self, texts: Sequence[str] = ()) -> None:
        self.given = list(dict.fromkeys(map(_parse, texts)))
        if len(self.given) > MAX_CANDIDATES:
            raise ValueError(f"at most {MAX_CANDIDATES} addresses can be advertised")
        self._found: dict[str, list[str]] = {}
        ports = [address.port for address in self.given if not address.host]
        if len(ports) > 1:
            raise ValueError("only one port can be advertised without a host")
        self.port = ports[0] if ports else None  # at whatever address others see us

    def __bool__(self) -> bool:
        return bool(self.given)

    @property
    def addresses(self) -> list[Address]:
        return [
            Address(ip, address.port)
            for address in self.given
            for ip in ([address.host] if address.ip else self._found.get(address.host, ()))
        ]

    async def follow(self, host: Host, on_change: Callable[[], None]) -> None:
        names = dict.fromkeys(each.host for each in self.given if each.host and not each.ip)
        failing: set[str] = set()
        while names:
            for name in names:
                try:
                    found = sorted(await host.resolve(name))
                except OSError as error:
                    if name not in failing:
                        log.warning("advertised name not found", name=name, cause=describe(error))
                    failing.add(name)
                    continue
                failing.discard(name)
                if found != self._found.get(name):
                    self._found[name] = found
                    on_change()
            await asyncio.sleep(RETRY_AFTER if failing else LOOK_UP_EVERY)


def advertised_in_environment() -> list[str]:
    texts = os.environ.get("MOBISTREAM_ADVERTISE", "").replace(",", " ").split()
    try:
        Advertised(texts)
    except ValueError as error:
        raise ValueError(f"MOBISTREAM_ADVERTISE: {error}") from None
    return texts


def _parse(text: str) -> Address:
    try:
        address = Address.parse_local(text)
    except ValueError as error:
        raise ValueError(f"bad address to advertise: {error}") from None
    if not address.port:
        raise ValueError(f"{text!r} can't be advertised: nobody can dial port 0")
    if address.ip and not (address.is_loopback or candidates([address], source=None)):
        raise ValueError(
            f"{text!r} can't be advertised, as no other machine can dial it: "
            f"give the outside address, or :{address.port} for the one that the nameserver sees"
        )
    return address
