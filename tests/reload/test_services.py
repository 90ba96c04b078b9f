"""`mobistream service`, and what a reload makes of its edits."""

import asyncio

import pytest
from click.testing import CliRunner

from mobistream import StreamLost
from mobistream.cli.main import main
from mobistream.config import Home
from tests import needs
from tests.cli.processes import contact_of, stranger
from tests.reload.chain import Target, served, works

pytestmark = pytest.mark.one_loop


def service(*words, status=0):
    result = CliRunner().invoke(main, ["service", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_services_are_added_changed_listed_and_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "mobistream reload" in service("add", "ssh", 2222).stderr
    service("add", "db", "./a socket")
    service("add", "ssh", " 22 ")
    assert service("list").stdout == f"db   {tmp_path}/a socket\nssh  22\n"
    service("remove", "DB")
    assert "there is no service 'db'" in service("remove", "db", status=1).stderr
    assert Home().stored_config().services == {"ssh": "22"}


@pytest.mark.parametrize(
    "words", [("a b", 22), ("", 22), ("a", 0), ("a", 70000), ("a", "db"), ("a", "/x#y"), ("a", "")]
)
def test_a_bad_service_is_refused_and_the_config_stays(words):
    service("add", "ssh", 22)
    before = Home().config_file.read_bytes()
    assert service("add", *words, status=1).stderr.startswith("Error: ")
    assert Home().config_file.read_bytes() == before


async def test_a_reload_follows_the_config_and_open_streams_go_on(installed, tmp_path):
    async with stranger() as client, Target() as first, Target() as second:
        grants = [f"{name}={client.id}\n" for name in ("REMOVED", "added", "changed")]
        (allow := tmp_path / "allow").write_text("".join(grants))
        service("add", "removed", first.place)
        service("add", "changed", first.place)
        with installed.start("serve", "--allow-file", allow) as serve:
            contact = await contact_of(serve)

            def open(name, target):
                return target.pair(client.open_connection(contact, name))

            removed, changed = await open("removed", first), await open("changed", first)
            service("remove", "removed")
            service("add", "changed", second.place)
            service("add", "added", second.place)
            await installed.reload()
            new = await open("changed", second), await open("added", second)
            for ends in removed, changed, *new:
                assert await works(*ends)
            with pytest.raises(TimeoutError):  # an open waits for its service to appear
                await asyncio.wait_for(client.open_connection(contact, "removed"), 0.2)
            assert list(serve.events("serving")[-1]["services"]) == ["changed", "added"]

            allow.write_text("".join(grants[1:]))
            with pytest.raises(StreamLost):
                await removed[0].reader.read()
            with pytest.raises(ConnectionResetError):
                await removed[1].reader.read()
            assert await works(*changed)


@needs.slow
async def test_the_last_service_can_be_removed(installed):
    async with served(installed) as (_, ends, _):
        service("remove", "test")
        await installed.reload()
        assert await works(*ends)


async def test_reload_names_what_it_ignores_in_the_config(installed):
    with installed.start("serve", "ssh=22") as serve:
        await serve.logged("serving")
        Home().config_file.write_bytes(b"Service  web  8080\r\nservice db\r\n")
        status, _, said = await installed.run("reload")
        assert status == 0
        assert "service NAME TARGET" in said and "the config's services (web)" in said
        assert serve.events("serving")[-1]["services"] == {"ssh": "22"}
