"""The roster's file, and tokens."""

import concurrent.futures
import dataclasses
import re
import textwrap
from pathlib import Path

import pytest

from mobistream import ConfigError
from mobistream.config import Config, Home
from mobistream.fleet import entries as e
from mobistream.fleet.storage import StoredRoster, add_members, membership_file
from mobistream.fleet.token import MAX_TEXT, Token
from mobistream.log import redacted
from tests.fleet.branches import FOUNDER, Branch, founded, id_of
from tests.fleet.support import granted, stored

DATA = Path(__file__).parents[1] / "data/fleet-1"
TOKEN = (DATA / "token").read_text().strip()


@pytest.fixture
def roster():
    (roster := founded()).remove("alice")
    return roster


@pytest.fixture
def path(tmp_path, roster, syncs):
    return stored(tmp_path / "roster", roster.entries).path


def saving(program, *entries):
    for entry in entries:
        program.add(entry)
    program.save()
    return StoredRoster.load(program.path).entries


def test_a_roster_of_format_1_opens_whole_and_is_written_the_same(tmp_path):
    roster = StoredRoster.load(DATA / "roster")
    assert {type(entry.verify(FOUNDER).change) for entry in roster.entries} == {
        e.KINDS[code] for code in range(1, 10)
    }
    members = {each.name: each.group for each in roster.members.values()}
    assert members == {"desk": "admins", "bob": "ops", "rover": "robots"}
    assert granted(roster) == {("ops", "robots", "ssh")} and roster.admins == [FOUNDER]
    assert roster.was_removed(id_of("alice"))
    assert roster.invitations[id_of("ops")].ending == "cancelled"
    copy = stored(tmp_path / "roster", roster.entries)
    assert copy.path.read_bytes() == roster.path.read_bytes()


def test_a_token_of_format_1_still_joins_its_roster():
    token, roster = Token.parse(TOKEN), StoredRoster.load(DATA / "roster")
    assert token.text() == TOKEN and token.fleet == roster.fleet
    assert list(map(str, token.nameservers)) == [f"{id_of('nameserver')}@ns.example:7400"]
    assert roster.invitations[token.identity.id].terms.group == "robots"


def test_the_specification_lists_each_kind_with_its_fields():
    page = (Path(__file__).parents[2] / "docs/spec/fleet-protocol.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| (\d+) \| `(\w+)` \| (.*?) \|", page)
    assert {int(code): (name, fields.split(", ")) for code, name, fields in rows} == {
        code: (kind.__name__, [field.name for field in dataclasses.fields(kind)[2:]])
        for code, kind in e.KINDS.items()
    }


EDITS = {
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "spaces": lambda text: text.replace(b"\n", b" \n\n "),
    "a byte order mark": lambda text: b"\xef\xbb\xbf" + text,
    "no last line break": bytes.rstrip,
    "a torn tail": lambda text: text + text.splitlines()[1][:50],
    "zeros after a power cut": lambda text: text + bytes(300),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_untidy_file_reads_whole_and_can_be_added_to(path, roster, edit):
    path.write_bytes(edit(path.read_bytes()))
    assert (program := StoredRoster.load(path)).entries == roster.entries
    for service in "a", "b":
        assert saving(program, roster.do(e.Grant, "ops", "robots", service)) == roster.entries


def test_a_file_cut_anywhere_in_its_last_line_keeps_the_others(path, roster):
    content = path.read_bytes()
    for size in range(content.rindex(b"\n", 0, -1), len(content) - 1, 7):
        path.write_bytes(content[:size])
        assert (program := StoredRoster.load(path)).entries == roster.entries[:-1]
        assert saving(program, roster.entries[-1]) == roster.entries


def test_a_damaged_removal_lets_nobody_in(path, roster):
    content = path.read_bytes()
    path.write_bytes(content[:-20] + content[-20:].swapcase())
    assert (program := StoredRoster.load(path)).damaged and not program.members
    assert saving(program, *roster.entries) == roster.entries


def test_a_program_that_found_damage_does_not_undo_anothers_repair(path, roster):
    path.write_bytes(path.read_bytes() + b"damage\n")
    quick, slow = StoredRoster.load(path), StoredRoster.load(path)
    saving(quick, *roster.entries)
    assert saving(slow, *roster.entries[:-1]) == roster.entries


def test_a_file_that_was_put_back_to_an_older_one_gets_all_that_it_lacks(path, roster):
    program = StoredRoster.load(path)
    stored(path, roster.entries[:3])
    assert saving(program, roster.remove("rover")) == roster.entries


def test_an_entry_that_was_refused_where_it_stood_is_saved_again_once_taken(path, roster):
    *earlier, parent, child = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*earlier, child, parent]))
    assert (program := StoredRoster.load(path)).entries == roster.entries[:-1]
    assert saving(program, roster.entries[-1]) == roster.entries


def test_a_join_is_synced_too_since_a_hole_would_damage_the_file(path, roster, syncs):
    syncs.clear()
    saving(StoredRoster.load(path), roster.join("ops", "carol"))
    assert syncs == [path.stat().st_ino]


def test_several_programs_save_each_entry_once(path, roster):
    programs = [StoredRoster.load(path) for _ in range(4)]
    new = [roster.do(e.Grant, "ops", "robots", f"s{number}") for number in range(20)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda program: [saving(program, each) for each in new], programs))
    assert StoredRoster.load(path).entries == roster.entries
    assert len(path.read_bytes().splitlines()) == 1 + len(roster.entries)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("mobistream roster 2 anything\n", "needs a newer mobistream"),
        ("", "is no roster"),
        (f"mobistream roster 1 {FOUNDER[1:]}\n", "is no roster"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone_and_grants_nothing(path, roster, content, cause):
    program = StoredRoster.load(path)
    path.write_text(content)
    membership_file(path).unlink()
    config = add_members(Config(), Home(path.parent))
    assert config.members is None and cause in str(*config.faults)
    with pytest.raises(ConfigError, match=cause):
        saving(program, roster.remove("rover"))
    assert path.read_text() == content


def test_another_fleets_file_is_not_added_to(path):
    program = StoredRoster.load(path)
    StoredRoster(id_of("other"), path).create()
    with pytest.raises(ConfigError, match="no longer this fleet's"):
        saving(program, Branch(program.entries).remove("rover"))


PASTED = {
    "spaced": f"\ufeff {TOKEN[:3]} {TOKEN[3:70].upper()}\r\n\t{TOKEN[70:]}\n",
    "in quotes": f"TOKEN=\u201c{TOKEN}\u201d",
    "quoted by mail": "Ann wrote:\n> > " + "\n> > ".join(textwrap.wrap(TOKEN, 60)),
    "beside a comment": f"# mobi1_... is for mobi2_ robots\n{TOKEN}  # until May",
    "above a signature": f"{TOKEN}\n-- \nbest wishes",
    "twice": TOKEN + TOKEN,
    "under a subject that cuts it short": f"Subject: {TOKEN[:50]}\n\n{TOKEN}",
}


@pytest.mark.parametrize("text", PASTED.values(), ids=PASTED)
def test_a_token_is_found_and_masked_in_any_text(text):
    assert Token.parse(text) == Token.parse(TOKEN)
    assert TOKEN[70:85] not in redacted([text])[0]


def test_two_different_tokens_are_refused():
    other = dataclasses.replace(Token.parse(TOKEN), secret=bytes(16)).text()
    with pytest.raises(ValueError, match=r"^that has 2 different tokens: give only one$"):
        Token.parse(f"{other}\n> {TOKEN}")


def test_a_token_is_sought_only_in_a_text_up_to_the_limit():
    assert Token.parse(TOKEN.ljust(MAX_TEXT, "x")) == Token.parse(TOKEN)
    with pytest.raises(ValueError, match="too long"):
        Token.parse(TOKEN.ljust(MAX_TEXT + 1))


def test_any_wrong_or_missing_letter_is_called_a_typing_mistake():
    for at, letter in enumerate(TOKEN):
        for instead in "", "3" if letter == "2" else "2":
            with pytest.raises(ValueError, match="mistyped"):
                Token.parse(TOKEN[:at] + instead + TOKEN[at + 1 :])


def test_a_tokens_repr_has_no_secret():
    assert repr((token := Token.parse(TOKEN)).secret) not in repr(token)
