"""What must hold for any bytes that are read as an entry, a token or a roster's file."""

import contextlib
from pathlib import Path

from mobistream import ConfigError
from mobistream.fleet import entries as e
from mobistream.fleet import token
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.roster import Roster
from mobistream.fleet.storage import StoredRoster
from mobistream.fleet.token import Token
from tests.fleet.branches import Branch, appeal, id_of
from tests.fuzz.text import scratch_file

DATA = Path(__file__).parents[1] / "data/fleet-1"
ROSTER = StoredRoster.load(DATA / "roster")
FILES = [file := ROSTER.path.read_bytes(), file.replace(b"\n", b"\r\n")[:900]]
TOKEN = (DATA / "token").read_text().strip()
TOKENS = [TOKEN.encode(), token.body_of(TOKEN)]


def with_every_kind():
    roster, rover, contact = Branch(ROSTER.entries), id_of("rover"), f"{id_of('ns')}@ns.example"
    for edit in [
        (e.Invite, id_of("named"), "ops", 1, 2, "nas"),
        (e.NarrowRevoke, rover, "ops", None),
        (e.Rename, rover, "scout", "rover"),
        (e.Move, rover, "ops"),
        (e.AddNameserver, contact),
        (e.RemoveNameserver, contact),
        (e.Appoint, id_of("paper"), True),
    ]:
        roster.do(*edit, at=1)
    roster.do(e.NarrowGrant, rover, "ops", "ssh", at=1, until=2)
    roster.add(appeal(join := roster.sign_join("named", "nas"), "nas"))
    roster.accept(join, at=1)
    assert {type(entry.change) for entry in roster.entries} == {*e.KINDS.values()}
    return roster.entries


SIGNED = with_every_kind()
ENTRIES = [entry.raw for entry in SIGNED]


def check_entry(data):
    """Only what was signed verifies, and the rules stand up even to what wasn't."""
    try:
        entry = Entry.parse(data)
        roster = Roster(ROSTER.fleet)
        if isinstance(entry.change, e.Appeal):  # Only this checks that it holds a join.
            entry.verify(ROSTER.fleet)
        for each in SIGNED:
            with contextlib.suppress(Rejected):
                roster.add(each)
            with contextlib.suppress(Rejected):
                roster.add(entry)
        assert roster.admins or roster.recovery_key
        assert all(each.entry in roster for each in roster.grants())
        assert all(roster.id_of(each.name) == id for id, each in roster.members.items())
        entry.verify(ROSTER.fleet)
    except Rejected as error:
        assert str(error).isprintable() and len(str(error)) < 400
    else:
        assert data in ENTRIES


def check_token(data):
    """As text, and as fields with a good checksum, which a fuzzer would never find."""
    for text in data.decode(errors="surrogateescape"), token.encode(data):
        try:
            parsed = Token.parse(text)
        except ValueError as error:
            assert type(error) is ValueError and str(error).isprintable()
            assert len(text) < 30 or text[-20:] not in str(error)
        else:
            assert Token.parse(parsed.text()) == parsed
            assert parsed.identity and all(str(each).isprintable() for each in parsed.nameservers)


def check_file(data):
    """Whatever it holds, saving the whole roster to it leaves all of that readable."""
    with scratch_file(data) as path:
        try:
            roster = StoredRoster.load(path)
        except ConfigError as error:
            assert str(error).isprintable()
            return
        assert not (roster.damaged and roster.entries)
        if roster.fleet == ROSTER.fleet and set(roster.entries) <= set(ROSTER.entries):
            for entry in ROSTER.entries:
                with contextlib.suppress(Rejected):  # a join whose line was lost comes too late
                    roster.add(entry)
            roster.save()
            assert set(StoredRoster.load(path).entries) >= set(roster.entries)
