import json
import shlex
import signal
import socket

import click
import pytest

from mobistream import ANYONE, Identity, PeerRefused, Reason, StreamLost
from mobistream.cli.access import REFUSALS_A_MINUTE
from mobistream.cli.options import Duration
from mobistream.config import Home
from mobistream.ids import Contact
from nameserver.daemon import Nameserver
from tests.cli.processes import Command, contact_of, echo_server, echoes, stranger, until
from tests.needs import slow

pytestmark = pytest.mark.one_loop

ID = Identity.generate().id


@pytest.fixture
async def target():
    async with echo_server() as port:
        yield port


async def is_refused(endpoint, contact, service):
    try:
        _, writer = await endpoint.open_connection(contact, service)
    except PeerRefused:
        return True
    writer.transport.abort()
    return False


async def test_the_printed_ssh_command_works_as_pasted(target):
    with Command("serve", "--json-logs", "--allow", Home().identity().id, f"ssh={target}") as serve:
        await serve.logged("serving")
        ssh, flag, option, _ = shlex.split(serve.output.decode().splitlines()[1])
        program, *arguments = shlex.split(option.removeprefix("ProxyCommand="))
        assert (ssh, flag, program) == ("ssh", "-o", "mobistream")
        with open(__file__, "rb") as file, Command(*arguments, stdin=file) as connect:
            assert await connect.status() == 0
            file.seek(0)
            assert connect.output == file.read()


async def test_a_hang_up_as_at_an_ssh_logout_is_not_logged_as_a_loss(target):
    with Command("serve", "--json-logs", "--allow", Home().identity().id, f"ssh={target}") as serve:
        ours, theirs = socket.socketpair()
        with ours, theirs, Command("connect", await contact_of(serve), "ssh", stdin=theirs) as ssh:
            ours.sendall(b"exit")
            await until(lambda: ssh.output == b"exit")
            ssh.send_signal(signal.SIGHUP)
            await serve.logged("peer left")


async def test_access_is_per_service_and_stopping_tells_the_peer(target):
    async with stranger() as guest:
        allow = "--allow", f"web= {guest.id.upper()} "
        with Command("serve", "--json-logs", *allow, f"web={target}", f"db={target}") as serve:
            contact = await contact_of(serve)
            assert await is_refused(guest, contact, "db")
            reader, writer = await guest.open_connection(contact, "web")
            assert await echoes(reader, writer)
            await writer.get_extra_info("stream").flush()
            serve.terminate()
            with pytest.raises(StreamLost) as loss:
                await reader.read()
            assert loss.value.reason is Reason.SHUTDOWN
            assert await serve.status() == 0


async def test_nobody_is_allowed_by_default_and_refusals_are_logged_within_bounds(target):
    with Command("serve", "--json-logs", f"ssh={target}") as serve:
        contact = await contact_of(serve)
        async with stranger() as guest:
            for _ in range(3):
                assert await is_refused(guest, contact, "ssh")
        (refusal,) = serve.events("peer refused")
        assert f"--allow ssh={guest.id}" in refusal["to_allow"]

        for _ in range(REFUSALS_A_MINUTE + 3):
            async with stranger() as guest:
                assert await is_refused(guest, contact, "ssh")
        assert len(serve.events("peer refused")) == REFUSALS_A_MINUTE
        assert len(serve.events("too many")) == 1


async def test_the_allow_file_enrols_and_revokes_as_people_edit_it(target, tmp_path):
    file = tmp_path / "allow"
    file.write_text("# nobody yet\n")
    offers = f"web={target}", f"db={target}"
    with Command("serve", "--json-logs", "--allow-file", file, *offers) as serve:
        contact = await contact_of(serve)
        async with stranger() as guest:
            assert await is_refused(guest, contact, "web")
            assert str(file) in serve.events("peer refused")[0]["to_allow"]

            Home().add_peer("laptop", Contact(guest.id))
            saved = f"\ufeff\r\n WEB = Laptop  # mine\r\n\t{ID.upper()} \r\nelsewhere=laptop\r\n"
            file.write_bytes(saved.encode())
            assert (await serve.logged("allow file reloaded"))["entries"] == 3
            assert await is_refused(guest, contact, "db")
            reader, writer = await guest.open_connection(contact, "web")

            file.write_text("web=\nweb=laptop\n")
            assert (await serve.logged("entry ignored"))["line"] == 1
            await until(lambda: serve.events("allow file reloaded")[-1]["entries"] == 1)
            assert await echoes(reader, writer)
            await writer.get_extra_info("stream").flush()

            file.write_text(f"{ID}\noops,\n")
            with pytest.raises(StreamLost) as loss:
                await reader.read()
            assert loss.value.reason is Reason.NOT_ALLOWED


@pytest.mark.parametrize("option", ["--allow", "--allow-file"])
@slow
async def test_removing_a_nickname_ends_the_streams_that_it_allowed(target, tmp_path, option):
    (file := tmp_path / "allow").write_text("Laptop")
    allow = option, "Laptop" if option == "--allow" else file
    async with stranger() as guest:
        Home().add_peer("laptop", Contact(guest.id))
        with Command("serve", "--json-logs", *allow, f"web={target}") as serve:
            reader, _writer = await guest.open_connection(await contact_of(serve), "web")
            Home().remove_peer("laptop")
            with pytest.raises(StreamLost, match="does not allow"):
                await reader.read()


async def output_of(*arguments, status=0):
    with Command(*arguments) as command:
        assert await command.status() == status
        return command.output.decode()


async def test_it_starts_on_the_readable_lines_and_the_others_are_named(target, tmp_path):
    (file := tmp_path / "allow").write_text(f"{ID}@web\nlaptop\n")
    async with stranger() as guest:
        Home().add_peer("laptop", Contact(guest.id))
        config = Home().config_file
        config.write_text(f"{config.read_text()}oops\n")
        with Command("serve", "--json-logs", "--allow-file", file, f"web={target}") as serve:
            reader, writer = await guest.open_connection(await contact_of(serve), "web")
            assert await echoes(reader, writer)
            writer.transport.abort()
            logged = serve.events("entry ignored")
            listed = json.loads(await output_of("status", "--json"))["faults"]
            table, findings = await output_of("status"), await output_of("doctor", status=1)
    for faults in logged, listed:
        assert [(each["file"], each["line"]) for each in faults] == [
            (str(config), 3),
            (str(file), 1),
        ]
    for text in table, findings:
        assert text.count(f"{config}, line 3: expected `peer NAME") == 1
        assert text.count(f"{file}, line 1: '@web' looks like a service") == 1


async def test_it_starts_for_the_ids_that_it_is_given_though_no_file_is_usable(target, tmp_path):
    Home().path.mkdir()
    Home().config_file.write_text(f"version 2\npeer laptop {ID}\n")
    async with stranger() as guest:
        allow = "--allow", guest.id, "--allow", "laptop", "--allow-file", tmp_path / "missing"
        with Command("serve", "--json-logs", *allow, f"web={target}") as serve:
            assert not await is_refused(guest, await contact_of(serve), "web")
    newer, missing = (event["cause"] for event in serve.events("file ignored"))
    assert "newer mobistream" in newer and "No such file" in missing
    assert "peer add laptop" in serve.events("entry ignored")[0]["cause"]


async def test_it_uses_the_nameserver_of_a_config_that_has_a_broken_line():
    async with Nameserver(Identity.generate(), listen="127.0.0.1:0", allow=ANYONE) as nameserver:
        Home().path.mkdir()
        Home().config_file.write_text(f"oops\nnameserver {nameserver.contact}\n")
        with Command("serve", "--json-logs", "web=80") as serve:
            await serve.logged("nameserver reached")


async def test_connect_names_a_broken_line_of_the_config_and_goes_on(target):
    with Command("serve", "--json-logs", "--allow", Home().identity().id, f"web={target}") as serve:
        Home().config_file.write_text(f"oops\npeer robot {await contact_of(serve)}\n")
        with Command("connect", "robot", "web") as connect:
            assert await connect.status() == 0
            assert f"ignored {Home().config_file}, line 1" in connect.said


async def test_it_starts_without_its_nameserver_and_names_that_in_the_command():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nameserver = f"{ID}@127.0.0.1:{unused.getsockname()[1]}"
        with Command("serve", "--nameserver", nameserver, "web=80") as serve:
            own_id = Home().identity().id
            await until(lambda: b"connect" in serve.output)
            assert f"forward --nameserver {nameserver} {own_id} 20080=web" in serve.output.decode()


BAD_INPUT = {
    "not SERVICE=TARGET": ["serve", "22"],
    "mobistream service add": ["serve"],
    "neither [HOST:]PORT": ["serve", "dns=53/sctp"],
    "only HOST:PORT": ["forward", f"{ID}@127.0.0.1:1", "http://localhost:8080/api=web"],
    "two targets": ["serve", "ssh=22", "ssh=23"],
    "--allow names 'shh'": ["serve", "--allow", f"shh={ID}", "ssh=22"],
    "not [SERVICE=]PEER": ["serve", "--allow", f"={ID}", "ssh=22"],
    "write ssh=ID": ["serve", "--allow", f"{ID}@ssh", "ssh=22"],
    "is no id": ["serve", "--allow", ID[1:], "ssh=22"],
    "not LOCAL=SERVICE": ["forward", ID, "8080"],
}


@pytest.mark.parametrize("cause", BAD_INPUT)
async def test_bad_input_gets_one_line(cause):
    with Command(*BAD_INPUT[cause]) as command:
        assert await command.status() == 1
        (line,) = command.said.splitlines()
        assert cause in line


async def test_a_port_that_is_taken_gets_a_cure(target):
    with Command("serve", "--listen", f"127.0.0.1:{target}", "ssh=22") as serve:
        assert await serve.status() == 1
        (line,) = serve.said.splitlines()
        assert "--listen :7402" in line


DURATIONS = {"90": 90, "1.5h": 5400, "1h30m": 5400, " 3D ": 259200, "250ms": 0.25, "1m 5s": 65}
DURATIONS |= {"30min": 1800, "30 days": 30 * 86400, "1y": 365 * 86400, "6m": 360, "1H30M": 5400}
DURATIONS |= {"2 Weeks": 14 * 86400, "1 hour 5 mins": 3900}


@pytest.mark.parametrize("text", DURATIONS)
def test_durations_read_as_people_type_them(text):
    assert Duration().convert(text, None, None) == DURATIONS[text]


@pytest.mark.parametrize(
    "text", ["", "0", "-1", "h", "1h30", "3x", "5mss", "nan", "1,5h", "1.2.3s"]
)
def test_other_text_is_no_duration(text):
    with pytest.raises(click.BadParameter):
        Duration().convert(text, None, None)


@pytest.mark.parametrize("text", ["6M", "6 M", "1y6m", "1M15d", "6mo", "6 months"])
def test_a_duration_that_may_count_months_is_refused(text):
    with pytest.raises(click.BadParameter, match=r"months.*give days"):
        Duration().convert(text, None, None)
