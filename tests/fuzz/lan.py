"""What must hold for any packet on the LAN's port."""

from types import SimpleNamespace

from mobistream.discovery import lan
from mobistream.ids import id_of
from mobistream.protocol.addresses import Address
from mobistream.system.interfaces import LocalAddress
from mobistream.testing import Network, run

ID, INSTANCE, SOURCE = id_of(bytes(32)), b"i" * 16, Address("192.0.2.9", 40000)
CIPHER, TICKET = lan.cipher_for(ID), b"t" * lan.TICKET_SIZE
BODIES = lan.Plaintext(INSTANCE), lan.Plaintext(INSTANCE, 22)
SEEDS = [
    lan.seal(CIPHER, kind, TICKET, bytes(lan.NONCE_SIZE), body)
    for kind in (lan.QUESTION, lan.ANSWER)
    for body in BODIES
]


def check_packet(data):
    """Only a packet that was made with the id has an effect, and it points only at its source."""
    sent, found = run(deliver(data))
    assert data in SEEDS or not (sent or found)
    # Whoever knows the id can encrypt any body.
    for kind in lan.QUESTION, lan.ANSWER:
        header = kind + TICKET + (nonce := bytes(lan.NONCE_SIZE))
        sent, found = run(deliver(packet := header + CIPHER.encrypt(nonce, data, header)))
        assert sum(map(len, sent)) <= len(packet)
        assert all(each.port and each.host == SOURCE.host for each in found)


async def deliver(packet):
    host, sent, hearers = Network().machine(), [], []
    host.token = lambda: TICKET
    sockets = SimpleNamespace(join=id, reply=lambda packet, *_: sent.append(packet))
    host.open_multicast = lambda *callbacks: hearers.extend(callbacks) or sockets
    monitor = SimpleNamespace(lan_addresses=lambda: [LocalAddress("192.0.2.1", "eth0")])
    links = SimpleNamespace(host=host, monitor=monitor, instance=INSTANCE)
    links.listening = [Address("", 7401)]
    search = lan.LanSearch(lan.Lan(links, ID, lambda: True), ID, None, lambda: None, delay=9)
    for hear in hearers:
        hear(packet, SOURCE)
    return sent, search.found
