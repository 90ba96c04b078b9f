import pytest

from mobistream.config import Home
from mobistream.ids import Contact, id_of
from mobistream.protocol.addresses import Address, LineAddress

ID = id_of(bytes(32))
DEVICE = "/dev/serial/by-path/pci-0000:00:14.0-USB-0:1"


@pytest.mark.parametrize(
    "where",
    [f"robot,serial://{DEVICE}?baud=9600", f" SERIAL://{DEVICE}?Baud=9600 , Robot:7401 "],
)
def test_a_peer_may_have_both_kinds_of_address(where):
    contact = Contact.parse(f"{ID}@{where}")
    assert contact == Contact(ID, Address("robot", 7401), LineAddress(DEVICE, 9600))
    Home().add_peer("robot", contact)
    assert Home().config().contact("robot") == contact


def test_a_host_may_be_called_serial():
    assert Contact.parse(f"{ID}@serial:22") == Contact(ID, Address("serial", 22))


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("serial://dev/ttyS0", "is no serial line"),
        ("serial://socket://127.0.0.1:1", "is no serial line"),
        ("serial:///dev/ttyS0?parity=E", "is no serial line"),
        ("serial:///dev/ttyS0?baud=0", "baud must be from"),
        ("serial:///dev/ttyS0,serial:///dev/ttyS1", "one host and one serial line"),
        ("a,b", "one host and one serial line"),
    ],
)
def test_a_bad_address_is_refused(where, words):
    with pytest.raises(ValueError, match=words):
        Contact.parse(f"{ID}@{where}")


@pytest.mark.parametrize("where", ["serial:///dev/ttyS0", "host,serial:///dev/ttyS0"])
def test_a_nameserver_is_never_on_a_line(where):
    with pytest.raises(ValueError, match="nameserver can't be on a serial line"):
        Contact.parse_nameserver(f"{ID}@{where}")
