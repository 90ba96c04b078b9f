"""Reaching IPv4 addresses from a network that has only IPv6, through its NAT64 translator."""

import ipaddress

# This name has only these IPv4 addresses, so any IPv6 address of it shows the prefix (RFC 7050).
IPV4_ONLY = "ipv4only.arpa"
_ITS_ADDRESSES = bytes([192, 0, 0, 170]), bytes([192, 0, 0, 171])
_WELL_KNOWN = ipaddress.IPv6Address("64:ff9b::192.0.0.170")
# After a prefix of each length, an IPv4 address takes four of these bytes (RFC 6052).
_USABLE = [place for place in range(16) if place != 8]
_PLACES = [[at for at in _USABLE if at >= size // 8][:4] for size in (96, 64, 56, 48, 40, 32)]


def translate(ipv4: str, answer: str) -> str | None:
    """The IPv6 address for `ipv4`, given one `answer` for `IPV4_ONLY`.

    A resolver that is not the carrier's gives only IPv4 answers, so we guess the usual prefix.
    """
    target, sample = ipaddress.IPv4Address(ipv4), ipaddress.ip_address(answer)
    if sample.version == 4:
        sample = _WELL_KNOWN
    if sample.packed[:12] == _WELL_KNOWN.packed[:12] and not target.is_global:
        return None  # Translators must drop those.
    packed = bytearray(sample.packed)
    for places in _PLACES:
        if bytes(packed[at] for at in places) in _ITS_ADDRESSES:
            for at, byte in zip(places, target.packed, strict=True):
                packed[at] = byte
            return str(ipaddress.IPv6Address(bytes(packed)))
    return None
