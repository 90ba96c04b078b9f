"""Targets and local addresses, as people type them."""

import os

import pytest

from mobistream.config import Home, parse_place
from mobistream.protocol.addresses import Address
from tests.test_config import home_with

LOCAL = Address("127.0.0.1", 8080)
PLAIN = {
    "http://localhost:8080": Address("localhost", 8080),
    "HTTPS://Camera.test/": Address("camera.test", 443),
    "tcp://[::1]:8080": Address("::1", 8080),
    "tcp://:8080": LOCAL,
    "8080/tcp": LOCAL,
    "tcp:8080": LOCAL,
    "TCP:127.0.0.1:8080": LOCAL,
    "app.d/db.sock": "app.d/db.sock",
    "127.0.0.1:8080/TCP": LOCAL,
    "127.0.0.1:8080/": LOCAL,
    '"8080"': LOCAL,
    "'/run/my db.sock'": "/run/my db.sock",
    "unix:///run/db": "/run/db",
    "unix:/run/db": "/run/db",
    "run/db.sock": "run/db.sock",
    "./8080/tcp": "./8080/tcp",
    "/run/a=b:'c'": "/run/a=b:'c'",
}
REFUSED = {
    "http://localhost:8080/api": "only HOST:PORT after http://",
    "http://me:hunter2@localhost:8080": "only HOST:PORT after http://",
    "tcp://localhost": "lacks a port",
    "sctp://localhost:53": "no TCP or UDP address",
    "postgres://me:hunter2@localhost/db": "no TCP or UDP address",
    "me:hunter2@localhost:22": "neither",
    "8080/http": "neither",
    "8080/tcp/": "neither",
    "192.168.1.5/admin": "neither",
    "example.com/app": "neither",
    "localhost/api": "neither",
    "//localhost:8080": "neither",
    "localhost/8080": "neither",
    "localhost:8080/api": "neither",
    '"/run/db': "neither",
    "=/run/db": "neither",
    "$XDG_RUNTIME_DIR/db": "neither",
}


@pytest.mark.parametrize("text", PLAIN)
def test_what_is_plain_is_read_and_stored_as_it_was_meant(text):
    assert parse_place(text) == (place := PLAIN[text]) == parse_place(str(place))
    Home().add_service("web", text)
    stored = parse_place(Home().config().services["web"])
    assert stored == (os.path.abspath(place) if isinstance(place, str) else place)


@pytest.mark.parametrize("text", REFUSED)
def test_the_rest_is_refused_with_the_cause_and_without_a_password(text):
    with pytest.raises(ValueError, match=REFUSED[text]) as caught:
        parse_place(text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "entry", ["db /run/a b", "db = /run/a b", "db=/run/a b", 'db "/run/a b"', "DB= '/run/a b' # c"]
)
def test_quotes_and_an_equals_sign_in_the_config_are_no_part_of_a_path(entry):
    home = home_with(f"service {entry}\n")
    assert list(home.config().services.values()) == ["/run/a b"]
    home.add_service("db", "5432")
    assert home.config().services == {"db": "5432"} and not home.config().faults


@pytest.mark.parametrize("path", ["/home/me/http:/localhost:8080", '/home/me/"/run/db"', "/a = b"])
def test_any_path_that_an_earlier_release_stored_is_kept(path):
    assert home_with(f"version 1\nservice web {path}\n").config().services == {"web": path}
