"""What checking a route needs if that route is a serial line."""

from mobistream.cli.doctor.findings import cure_for_dial
from mobistream.cli.doctor.probe import Probe
from mobistream.links.link import Link
from mobistream.protocol.addresses import Address, LineAddress

HANDSHAKE_BYTES = 12_000  # with room for noise


class _Unopened(ConnectionError):
    """Its words are the cause and the cure, which an errno would hide."""


def line_time(address: Address | LineAddress) -> float:
    """How much longer than elsewhere a handshake may take."""
    return HANDSHAKE_BYTES / address.rate if isinstance(address, LineAddress) else 0.0


async def connect_line(probe: Probe, address: LineAddress, peer_id: str) -> Link:
    try:
        await probe.lines.open(address)
    except OSError as error:
        raise _Unopened(error.strerror) from None
    return await probe.lines.dial(address, peer_id)


def cure_for_line(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "check the cable or the radios, the baud rate, and that the peer listens on its end"
    return "" if isinstance(error, _Unopened) else cure_for_dial(error, "mobistream serve")
