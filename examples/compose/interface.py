"""The container's network interface, changed from outside the library as DHCP would change it."""

import asyncio
import json
from ipaddress import IPv4Interface

DEVICE = "eth0"
OFFLINE = 0.5  # long enough that, moving at once, neither is back before the other has left


class Interface:
    def __init__(self, address: IPv4Interface) -> None:
        self.address = address

    @classmethod
    async def find(cls) -> "Interface":
        (device,) = json.loads(await _ip("-json", "-4", "address", "show", "dev", DEVICE))
        (info,) = device["addr_info"]
        return cls(IPv4Interface((info["local"], info["prefixlen"])))

    def sibling(self, number: int) -> IPv4Interface:
        """Another address in the subnet, whichever one Docker chose."""
        subnet = self.address.network
        return IPv4Interface((subnet[number], subnet.prefixlen))

    async def move_to(self, address: IPv4Interface) -> None:
        await _ip("address", "delete", str(self.address), "dev", DEVICE)
        await asyncio.sleep(OFFLINE)
        await _ip("address", "add", str(address), "dev", DEVICE)
        self.address = address


async def _ip(*arguments: str) -> bytes:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec("ip", *arguments, stdout=pipe, stderr=pipe)
    output, errors = await process.communicate()
    if process.returncode:
        raise OSError(f"ip {' '.join(arguments)}: {errors.decode().strip()}")
    return output
