import re
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from mobistream import ConfigError, Endpoint
from mobistream.config import Config, Home
from mobistream.ids import Contact
from mobistream.protocol.addresses import Address

ID = "hnvcppgow2sc2yvdvdicu3ynonsteflxdxrehjr2ybekdc2z3iurjtc7"
OTHER_ID = "aaaqeayeaudaocajbifqydiob4ibceqtcqkrmfyydenbwha5dyp66yge"

# As version 1 wrote it, and a person added to it. It must always open: never edit it.
VERSION_1 = f"""\
version 1
# The fleet
peer robot {ID}  # in the barn
peer base {OTHER_ID}@[::1]:22
nameserver {OTHER_ID}@ns.example
"""
MEANING = Config(
    peers={"robot": Contact(ID), "base": Contact(OTHER_ID, Address("::1", 22))},
    nameservers=[Contact(OTHER_ID, Address("ns.example", 7400))],
)
SAVED = {
    "as written": VERSION_1,
    "CRLF": VERSION_1.replace("\n", "\r\n"),
    "CR": VERSION_1.replace("\n", "\r"),
    "a cp1252 comment": VERSION_1.replace("fleet", "Zo\udceb"),
    "a line separator in a comment": VERSION_1.replace("fleet", f"\u2028peer gone {ID}"),
    "BOM": "\ufeff" + VERSION_1,
    "blank lines": "\n" + VERSION_1.replace("\n", "\n \n\n"),
    "spaces": VERSION_1.replace(" ", " \t").replace("\n", "  \n "),
    "upper case": VERSION_1.upper(),
    "no last newline": VERSION_1.rstrip(),
    "no version": VERSION_1.partition("\n")[2],
}


def home_with(text):
    home = Home()
    home.path.mkdir()
    home.config_file.write_bytes(text.encode(errors="surrogateescape"))
    return home


@pytest.mark.parametrize("how", SAVED)
def test_a_version_1_file_opens_and_can_be_edited_however_it_was_saved(how):
    home = home_with(SAVED[how])
    assert home.config() == MEANING
    home.add_peer("robot", Contact(ID))
    home.add_peer("drone", Contact(ID))
    home.remove_peer("base")
    home.remove_nameserver(OTHER_ID)
    assert home.config() == Config(peers={"robot": Contact(ID), "drone": Contact(ID)})


def test_reading_makes_no_files():
    assert Home().config() == Config()
    assert not Home().path.exists()


def test_a_new_file_is_private_and_has_a_version():
    home = Home()
    home.add_peer("robot", Contact(ID))
    assert home.config_file.read_text() == f"version 1\npeer robot {ID}\n"
    assert stat.S_IMODE(home.config_file.stat().st_mode) == 0o600
    assert stat.S_IMODE(home.path.stat().st_mode) == 0o700


def test_an_edit_keeps_comments_and_the_order_of_lines():
    home = home_with(VERSION_1)
    home.add_peer("robot", Contact(ID, Address("barn", 1)))
    assert home.config_file.read_text() == VERSION_1.replace(ID, f"{ID}@barn:1")


def test_an_edit_goes_through_a_symbolic_link():
    home = home_with(VERSION_1)
    home.config_file.symlink_to(home.config_file.rename(kept := home.path / "dotfile"))
    home.remove_peer("robot")
    assert "robot" not in kept.read_text()


def test_edits_at_the_same_time_are_all_kept():
    names = {f"robot{number}" for number in range(12)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: Home().add_peer(name, Contact(ID)), names))
    assert set(Home().config().peers) == names


BROKEN = {
    f"peer drone b{ID[1:]}": "fails its checksum",
    f"peer Robot {OTHER_ID}": "taken by an earlier line",
    f"peer drone {ID}@barn,": "a comma too many",
    f"peer drone {ID}@127.000.000.010": "no IPv4 address",
    f"peer Zo\udceb {ID}": "not UTF-8",
    f"nameserver {ID}": "expected ID@HOST",
    "version 1,": "is no version",
    "robot": "expected `peer NAME",
}


@pytest.mark.parametrize("line", BROKEN, ids=BROKEN.values())
def test_a_broken_line_is_named_and_kept_and_the_others_count(line, caplog):
    home = home_with(f"{VERSION_1}{line}\n")
    saved, config = home.config_file.read_bytes(), Endpoint().config
    assert (config.peers, config.nameservers) == (MEANING.peers, MEANING.nameservers)
    (fault,) = config.faults
    assert str(fault).startswith(f"{home.config_file}, line 6: ") and BROKEN[line] in fault.cause
    assert "entry ignored" in caplog.text
    with pytest.raises(ConfigError, match="line 6"):
        config.contact("drone")
    home.remove_peer("base")
    assert home.config_file.read_bytes() == re.sub(b"peer base.*\n", b"", saved)


def test_a_newer_file_is_neither_used_nor_rewritten():
    home = home_with(text := VERSION_1.replace("version 1", "version 2"))
    for use in Endpoint, lambda: home.add_peer("drone", Contact(ID)):
        with pytest.raises(ConfigError, match="line 1: version 2 needs a newer mobistream"):
            use()
    assert home.config_file.read_text() == text


def test_a_file_that_cannot_be_opened_is_not_taken_for_an_empty_one():
    home = Home()
    home.config_file.mkdir(parents=True)
    for use in Endpoint, lambda: home.add_peer("drone", Contact(ID)):
        with pytest.raises(ConfigError, match="config: it is not a regular file"):
            use()


def test_the_name_of_an_interface_keeps_its_case():
    home = home_with(f"PEER robot {ID}@[FE80::1%enP2s0]\nNAMESERVER {ID}@[FE80::1%enP2s0]\n")
    contacts = home.config().peers["robot"], *home.config().nameservers
    assert [contact.address.host for contact in contacts] == ["fe80::1%enP2s0"] * 2


def test_a_broken_entry_can_be_removed():
    home = home_with(VERSION_1 + "peer drone mistyped\n")
    home.remove_peer("drone")
    assert home.config() == MEANING


def test_the_environment_overrides_the_nameservers(monkeypatch):
    home = home_with(VERSION_1)
    monkeypatch.setenv("MOBISTREAM_NAMESERVER", f"{ID}@a:1, {OTHER_ID}@b:2,")
    assert list(map(str, home.config().nameservers)) == [f"{ID}@a:1", f"{OTHER_ID}@b:2"]
    monkeypatch.setenv("MOBISTREAM_NAMESERVER", "")
    assert home.config().nameservers == []
    monkeypatch.setenv("MOBISTREAM_NAMESERVER", "ns.example")
    with pytest.raises(ValueError, match=r"^MOBISTREAM_NAMESERVER: "):
        home.config()


def test_a_peer_is_a_nickname_or_an_id():
    assert MEANING.contact(" Robot ") == MEANING.contact(ID.upper()) == Contact(ID)
    with pytest.raises(ValueError, match="mobistream peer add drone ID"):
        MEANING.contact("drone")
