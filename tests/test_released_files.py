"""What users of an earlier release have stored opens whole."""

import shutil
from pathlib import Path

import pytest

from mobistream.cli.access import AccessList
from mobistream.config import Home
from mobistream.ids import Contact
from nameserver.main import allow_list

DATA = Path(__file__).parent / "data" / "0.1.0"
OWN = "p77md3gcba472auqeormiwxuyjlif3wtypk2nu47utnyjffrcrtrt5d4"
LAPTOP = "vuf5ahgu5vxfm2lmkt4ox4qvgh4x3gyqxsim3zmfvougcck72mq6kljf"
BASE = "fipk5x4l4ouryo455ycwzh3fercri4rpkrvcfzmy5uw7we5iodqg7mpv"
DRONE = "nj2zb6zsdxeuh46xadlyl6z7p7q2ycfjbwks6bilhdtp5zsf7ke62c4b"
GUEST = "ov7ymlcuqo63okbfmyzdazfjomz25wtryxserhbsi7sseq5zr5mpoece"
NAMESERVER = "w3jlmp4hez4nuwundeddlum7pi2ycfoxxpwbhtssqiy4mxk3jytve25j"
OTHER = "2xgj6twhslzrbumvjhuysxxo7rlw63nwkw64wxktjmlor6kjd2oagtuf"


@pytest.fixture
def home():
    shutil.copytree(DATA, Home().path)
    return Home()


def test_the_identity_keeps_its_id(home):
    assert home.identity().id == OWN


def test_the_config_keeps_every_nickname_and_nameserver(home):
    config = home.config()
    assert {name: str(contact) for name, contact in config.peers.items()} == {
        "laptop": LAPTOP,
        "base": f"{BASE}@base.example:7401",
        "drone-7": f"{DRONE}@[2001:db8::7]:7500,serial:///dev/ttyUSB0?baud=57600",
    }
    nameservers = [f"{NAMESERVER}@ns.example:7400", f"{OTHER}@192.0.2.1:7500"]
    assert (list(map(str, config.nameservers)), config.faults) == (nameservers, [])


def test_an_edit_leaves_the_rest_of_the_config_as_it_was(home):
    home.add_peer("guest", Contact(GUEST))
    home.remove_peer("guest")
    assert home.config_file.read_bytes() == (DATA / "config").read_bytes()


def test_the_allow_file_grants_what_it_did(home):
    grants = AccessList(["ssh", "db", "web"], [], [DATA / "allow"]).grants
    expected = {(None, LAPTOP), ("db", BASE), ("web", GUEST), (None, OTHER), ("elsewhere", DRONE)}
    assert (grants.entries, grants.faults) == (expected, [])


def test_the_nameservers_allow_file_admits_whom_it_did():
    admitted = allow_list([], [DATA / "fleet"])
    assert (admitted.entries, admitted.faults) == ({LAPTOP, BASE}, [])
