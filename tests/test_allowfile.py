"""What `serve`'s files grant: as they are read, and as they are edited."""

import asyncio
import contextlib
import errno
import os
from pathlib import Path

import pytest

from mobistream.cli.access import AccessList
from mobistream.config import Home
from mobistream.files import MAX_FAULTS
from mobistream.ids import Contact, id_of

A, B, C = (id_of(bytes([number]) * 32) for number in range(3))
SERVICES = "ssh", "web.admin"
BOTH = f"{A}\n{B}\n"
AFTER_AN_EDIT, AT_THE_LATEST = 1.5, 4.5

virtual = pytest.mark.virtual


@pytest.fixture
def path(tmp_path):
    return tmp_path / "allow"


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def read(path, content, *given):
    save(path, content)
    return AccessList(SERVICES, given, [path])


def allowed(access, service="ssh"):
    return {id for id in (A, B, C) if access.allows(service, id)}


@contextlib.asynccontextmanager
async def following(access):
    """Gives who was allowed after each change."""
    changes = []
    task = asyncio.create_task(access.grants.follow(lambda: changes.append(allowed(access))))
    await asyncio.sleep(10.1)
    try:
        yield changes
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


SAVED = {
    "CRLF": f"version 1\r\n{A}\r\nssh={B}\r\n",
    "CR": f"version 1\r{A} # one\rssh={B}\r",
    "BOM": f"\ufeff{A}\nssh={B}",
    "case and spaces": f"\n VERSION\t1 \n\n\t{A.upper()}\u00a0\n SSH = {B} \n",
    "a cp1252 comment": f"{A} # Zoë\n# Zoë…\n{B}\n".encode("cp1252"),
    "addresses": f"{A}@192.0.2.7\n{A}@robot:7401\n{A}@robot.example\nssh={B}@robot\n",
    "a serial line": f"{A}@serial:///dev/ttyS0?baud=9600\nssh={B}@serial:///dev/ttyS0?baud=9600\n",
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(path, how):
    access = read(path, SAVED[how])
    assert (allowed(access), access.grants.faults) == ({A, B}, [])


@pytest.mark.parametrize("character", "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029", ids=ascii)
def test_a_comment_runs_to_the_end_of_its_line(path, character):
    access = read(path, f"{A}\n# gone:{character}{B}\noops\n")
    assert allowed(access) == {A}
    assert [fault.line for fault in access.grants.faults] == [3]


BROKEN = {
    f"{B},": "has 57 characters",
    f"{B} {C}": "is no id",
    f"{B}\u2028{C}": "is no id",
    f"{B[:-1]}a": "fails its checksum",
    B[:40]: "has 40 characters",
    f"{B}@ssh": "write ssh=ID",
    f"{B} @ SSH": "write SSH=ID",
    f"{B}@ssh:22": "write ssh=ID",
    f"{B}@web.admin": "write web.admin=ID",
    f"{B}@unserved": "write unserved=ID",
    f"ssh,web={B}": "is no service name",
    f"={B}": "not [SERVICE=]PEER",
    "ssh=": "not [SERVICE=]PEER",
    "laptop": "peer add laptop",
    "laptop,": "neither a nickname nor an id",
    "version 1,": "'1,' is no version",
    "version 0": "'0' is no version",
    "Zo\udceb": "not UTF-8",
    "x" * 5000: "over 1000 characters",
}


@pytest.mark.parametrize("line", BROKEN, ids=lambda line: ascii(line.replace(B, "ID")[:20]))
def test_a_broken_line_grants_nothing_and_is_named_and_the_others_count(path, line):
    access = read(path, f"# fleet\n{line}\n{A}\n".encode(errors="surrogateescape"))
    assert access.grants.entries == {(None, A)}
    (fault,) = access.grants.faults
    assert str(fault).startswith(f"{path}, line 2: ") and BROKEN[line] in fault.cause


def test_utf_16_is_named_as_such(path):
    access = read(path, BOTH.encode("utf-16"))
    assert allowed(access) == set()
    assert {fault.cause for fault in access.grants.faults} == {"it is not UTF-8 text"}


def test_only_so_many_broken_lines_are_named_and_the_rest_are_counted(path):
    access = read(path, "a b\n" * (MAX_FAULTS + 10) + A)
    assert allowed(access) == {A}
    assert [fault.line for fault in access.grants.faults] == list(range(1, MAX_FAULTS + 2))
    assert "9 later ones" in access.grants.faults[-1].cause


def test_every_file_that_is_given_counts(path, tmp_path):
    save(path, A)
    save(other := tmp_path / "other", B)
    assert allowed(AccessList(SERVICES, [C], [path, other])) == {A, B, C}


EDITS = {
    "a broken line": f"{A}\noops oops\n",
    "a typo in its own line": f"{A}\n{B}x\n",
    "a cp1252 comment": f"# Zoë\n{A}\n".encode("cp1252"),
    "an unknown nickname": f"{A}\nlaptop\n",
}


@virtual
@pytest.mark.parametrize("edit", EDITS)
async def test_a_peer_is_removed_whatever_else_the_edit_brings(path, edit):
    async with following(read(path, BOTH)) as changes:
        save(path, EDITS[edit])
        await asyncio.sleep(AFTER_AN_EDIT)
        assert changes == [{A}]


@virtual
async def test_a_line_is_added_while_another_is_broken(path):
    async with following(read(path, "oops oops\n")) as changes:
        save(path, f"oops oops\n{A}")
        await asyncio.sleep(0.5)
        assert changes == [{A}]


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


RUINS = {
    "57 characters": lambda path: save(path, f"{A},\n"),
    "needs a newer mobistream": lambda path: save(path, f"{A}\nversion 2\n{B}\n"),
    "No such file": Path.unlink,
    "not a regular file": replace_with(os.mkfifo),
    "symbolic links": replace_with(lambda path: path.symlink_to(path)),
}


@virtual
@pytest.mark.parametrize("cause", RUINS)
async def test_a_file_with_no_readable_line_grants_nothing_until_it_is_mended(path, cause):
    access = read(path, BOTH, C)
    async with following(access) as changes:
        RUINS[cause](path)
        await asyncio.sleep(AT_THE_LATEST)
        assert changes == [{C}]
        restarted = AccessList(SERVICES, [C], [path])
        assert allowed(restarted) == {C}
        (fault,) = access.grants.faults
        assert cause in fault.cause and restarted.grants.faults == [fault]
        path.unlink(missing_ok=True)
        save(path, A)
        await asyncio.sleep(0.5)
        assert (allowed(access), access.grants.faults) == ({A, C}, [])


@virtual
async def test_a_file_that_cannot_be_opened_counts_only_while_it_is_unchanged(path, monkeypatch):
    def read_bytes(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    async with following(read(path, BOTH)) as changes:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", read_bytes)
            await asyncio.sleep(60)
            assert changes == []
            save(path, f"{A}\n")
            await asyncio.sleep(AT_THE_LATEST)
        await asyncio.sleep(1)
        assert changes == [set(), {A}]


HALFWAY = {
    "moved away": Path.unlink,
    "emptied": lambda path: save(path, ""),
    "cut off": lambda path: save(path, path.read_text()[:-20]),
}


@virtual
@pytest.mark.parametrize("state", HALFWAY)
@pytest.mark.parametrize("file", ["allow", "config"])
async def test_a_save_that_stalls_halfway_removes_nobody(path, file, state):
    Home().add_peer("laptop", Contact(A))
    async with following(read(path, f"laptop\n{B}\n")) as changes:
        edited = path if file == "allow" else Home().config_file
        whole = edited.read_text()
        for _ in range(3):
            HALFWAY[state](edited)
            await asyncio.sleep(3.5)
            save(edited, whole)
            await asyncio.sleep(0.5)
        await asyncio.sleep(10)
        assert changes == []


@virtual
async def test_a_save_that_comes_line_by_line_removes_nobody(path):
    async with following(read(path, f"# one\n# two\n{BOTH}")) as changes:
        with path.open("w") as file:
            for line in "# one", "# two", A, B:
                print(line, file=file, flush=True)
                await asyncio.sleep(0.9)
        await asyncio.sleep(10)
        assert changes == []


@virtual
async def test_a_glimpse_of_half_a_nickname_grants_nothing(path):
    Home().add_peer("rover-1", Contact(A))
    Home().add_peer("rover-12", Contact(B))
    async with following(read(path, "")) as changes:
        save(path, "rover-1")
        await asyncio.sleep(0.25)
        save(path, "rover-12\n")
        await asyncio.sleep(10)
        assert changes == [{B}]


@virtual
async def test_a_file_that_keeps_changing_still_adds_and_removes(path):
    access = read(path, BOTH)
    async with following(access) as changes:
        for number in range(round(AT_THE_LATEST * 10)):
            save(path, f"{A}\n{C}\n{id_of(number.to_bytes(32))}\noops oops\n")
            await asyncio.sleep(0.1)
        assert changes == [{A, B, C}, {A, C}]
        assert [fault.line for fault in access.grants.faults] == [4]


@virtual
@pytest.mark.parametrize("given", [False, True], ids=["in the file", "by --allow"])
async def test_a_nickname_grants_what_the_config_says_now(path, given):
    home = Home()
    home.add_peer("laptop", Contact(A))
    access = AccessList(SERVICES, ["ssh=laptop"], []) if given else read(path, "ssh=laptop\n")
    async with following(access) as changes:
        save(home.config_file, "an unrelated bad line\n" + home.config_file.read_text())
        await asyncio.sleep(10)
        assert changes == []
        home.remove_peer("laptop")
        await asyncio.sleep(AFTER_AN_EDIT)
        assert changes == [set()]
        assert "peer add laptop" in access.grants.faults[-1].cause
        home.add_peer("laptop", Contact(B))
        await asyncio.sleep(0.5)
        assert changes == [set(), {B}]


@virtual
@pytest.mark.parametrize("cause", RUINS)
async def test_a_config_with_no_readable_line_takes_its_nicknames_with_it(path, cause):
    Home().add_peer("laptop", Contact(A))
    async with following(read(path, f"laptop\n{B}\n")) as changes:
        RUINS[cause](Home().config_file)
        await asyncio.sleep(AT_THE_LATEST)
        assert changes == [{B}]


@virtual
async def test_each_fault_is_logged_once(path, caplog):
    async with following(read(path, "a b\n")):
        save(path, "a b\nc d\n")
        await asyncio.sleep(10)
        path.unlink()
        await asyncio.sleep(10)
    events = [record.msg for record in caplog.records if record.levelname == "WARNING"]
    assert [(event.name, event.fields["file"], event.fields["line"]) for event in events] == [
        ("entry ignored", str(path), 1),
        ("entry ignored", str(path), 2),
        ("file ignored", str(path), None),
    ]
