"""What must hold for any text that is read as an id, an address, a contact, a proxy or a file."""

import contextlib
import functools
import tempfile
from pathlib import Path

from mobistream.cli.access import AccessList
from mobistream.config import Config, Home
from mobistream.ids import Contact, id_of, parse_id
from mobistream.log import redacted
from mobistream.protocol.addresses import Address
from mobistream.system.proxy import Proxy, ProxySettings
from nameserver.main import allow_list

ID = id_of(bytes(32))
ADDRESSES = ["robot.example:22", "192.0.2.1", "[2001:db8::1]:7401", "fe80::1%eth0", ":0", "größe"]
ADDRESSES += ["serial:///dev/ttyS0", "robot,serial:///dev/ttyUSB0?baud=57600"]
NAMES = [ID, f" {ID.upper()}\n", *ADDRESSES, *(f"{ID}@{address}" for address in ADDRESSES)]
CONFIGS = [
    f"version 1\npeer robot {ID}@robot.example:22  # ours\n\nnameserver {ID}@[2001:db8::1]\n",
    f"\ufeffPEER Robot {ID.upper()}\r\n",
]
ALLOW_FILES = [f"version 1\n{ID}  # the robot\r\n\n", f"ssh = {ID}\nhttp={ID}@robot\nlaptop\n"]
PROXY_URLS = ["proxy.example", "HTTP://me:p%40ss/#@[2001:db8::1]:3128/", "socks5h://a:b@192.0.2.1"]
NO_PROXIES = ["*", "localhost, .example.org:22,*.größe.", "192.0.2.0/24 ::1,[::1]:22,fe80::/10"]


def check_names(data):
    text = data.decode(errors="surrogateescape")  # as the command line gives it
    address = functools.partial(Address.parse, default_port=1)
    for parse in (parse_id, address, Contact.parse, Contact.parse_nameserver):
        try:
            value = parse(text)
        except ValueError as error:
            assert type(error) is ValueError and str(error).isprintable()
        else:
            assert parse(str(value)) == value
            assert str(value).isprintable() and " " not in str(value)


def check_proxy_url(data):
    text = data.decode(errors="surrogateescape")
    try:
        proxy = Proxy.parse(text)
    except ValueError as error:
        assert type(error) is ValueError and str(error).isprintable()
    else:
        assert Proxy.parse(str(proxy)) == Proxy(proxy.scheme, proxy.address)
        assert str(proxy).isprintable()
        masked = Proxy.parse(*redacted([text]))
        assert masked.address == proxy.address and masked.password.lstrip("/") in ("", "***")


def check_no_proxy(data):
    """No entry raises, or spoils another."""
    listed = data.decode(errors="surrogateescape")
    settings = ProxySettings.read("proxy.example", {"no_proxy": f"{listed},kept.example"})
    for target in "example.org:22", "192.0.2.1:1", "[::1]:22":
        assert settings.proxy_for(Address.parse(target)) in (None, settings.proxy)
    assert settings.proxy_for(Address("kept.example", 1)) is None


def check_config(data):
    with scratch_file(data) as path:
        home = Home()
        home.path, home.config_file = path.parent, path
        config = home.stored_config()
        check_faults(config.faults, path)
        lines = [f"peer {name} {contact}" for name, contact in config.peers.items()]
        lines += [f"nameserver {contact}" for contact in config.nameservers]
        path.write_text("\n".join(lines), encoding="utf-8")
        assert home.stored_config() == Config(config.peers, config.nameservers)


def check_allow_file(data):
    with scratch_file(data) as path:
        ids, grants = allow_list([], [path]), AccessList(["ssh"], [], [path]).grants
        check_faults([*ids.faults, *grants.faults], path)
        lines = data.split(b"\n" if b"\n" in data else b"\r")
        uncommented = [line.partition(b"#")[0].decode(errors="replace") for line in lines]
        for id in [*ids.entries, *(grant.peer for grant in grants.entries)]:
            assert any(id in line.lower() for line in uncommented)


def check_faults(faults, path):
    for fault in faults:
        assert str(fault).startswith(f"{path}, line ") and str(fault).isprintable()


@contextlib.contextmanager
def scratch_file(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield Path(file.name)
