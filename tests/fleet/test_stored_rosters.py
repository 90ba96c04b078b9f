"""Rosters that release 0.2.0 stored mean what they meant to it."""

import json
import os
from pathlib import Path

import pytest

from mobistream.fleet.admin import Admin
from mobistream.fleet.storage import StoredRoster
from tests.fleet.branches import Branch, id_of
from tests.verify.rosters.machines import Link, Machine, Nameserver, Nameservers, finished, key
from tests.verify.rosters.run import CONTACTS

DATA = Path(__file__).parents[1] / "data/0.2.0"
OUTCOMES = json.loads((DATA / "outcomes.json").read_text())


def check(roster, expected):
    members = {id: f"{each.name} {each.group}" for id, each in roster.members.items()}
    assert members == {id_of(who): each for who, each in expected["members"].items()}
    assert not any(each.contested for each in roster.members.values())
    assert set(roster.admins) == set(map(id_of, expected["admins"]))
    grants = (f"{each.source} {each.target} {each.service or '*'}" for each in roster.grants())
    assert sorted(grants) == expected["grants"]
    for invitation in (f"inv{number}" for number in range(20)):
        (nameserver := Nameserver()).roster = copy = Branch(roster.entries)
        answer = Link(nameserver, id_of("new")).offer(copy.sign_join(invitation, "new"))
        assert (not answer.refusal) == (invitation in expected["usable"])


@pytest.mark.parametrize("name", OUTCOMES)
def test_a_stored_roster_gives_the_same_outcome_also_after_its_first_new_edits(name):
    roster, expected = StoredRoster.load(DATA / name), OUTCOMES[name]
    check(roster, expected)
    senior = next(key(who) for who in expected["admins"] if id_of(who) == roster.admins[0])
    (machine := Machine(senior)).roster = roster
    (nameserver := Nameserver()).roster = Branch(roster.entries)
    nameservers = Nameservers(machine, nameserver)
    admin = Admin(senior, roster, nameservers, CONTACTS, lambda: os.urandom(32))
    finished(admin.add_nameserver(CONTACTS[0]))
    check(roster, expected)
    assert finished(admin.make_recovery_key()).identity.id == roster.recovery_key
    check(roster, expected)
