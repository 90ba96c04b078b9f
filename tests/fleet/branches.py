"""Rosters that sign their own entries, to be forked and merged. Keys go by name."""

import itertools
import time

from mobistream.fleet import entries as e
from mobistream.fleet.entries import SHORT_HASH, Entry
from mobistream.fleet.roster import Roster
from tests.verify.rosters.machines import FOUNDER, key
from tests.verify.rosters.verdict import outcome


def id_of(name):
    return key(name).id


class Branch(Roster):
    def __init__(self, entries=(), recovery_hash=b""):
        super().__init__(FOUNDER, recovery_hash)
        self.take(entries)

    def take(self, entries):
        for entry in entries:
            self.add(entry)
        return self

    def fork(self):
        return Branch(self.entries)

    def sign(self, kind, *fields, by="desk", **named):
        change = kind(id_of(by), self.parents, *fields, **{"at": int(time.time())} | named)
        return Entry.sign(FOUNDER, change, key(by))

    def do(self, kind, *fields, **named):
        self.add(entry := self.sign(kind, *fields, **named))
        return entry

    def sign_join(self, invitation, who, name=None):
        change = e.Join(id_of(invitation), self.parents, id_of(who), name or who)
        return Entry.sign(FOUNDER, change, key(invitation), key(who))

    def join(self, invitation, who, name=None):
        self.add(entry := self.sign_join(invitation, who, name))
        return entry

    def accept(self, *joins, **named):
        return self.do(e.AcceptJoins, tuple(join.hash[:SHORT_HASH] for join in joins), **named)

    def remove(self, who, **named):
        member = self.member(who)
        return self.do(e.Remove, member.id, member.invitation, member.name, **named)

    def member(self, who):
        return self.members.get(id_of(who))

    def lets(self, source, target="rover", service="ssh"):
        return self.allows(id_of(source), id_of(target), service)

    def is_led_by(self, *admins):
        return self.admins == [id_of(each) for each in admins]


def appeal(join, who):
    return Entry.sign(FOUNDER, e.Appeal(id_of(who), (), join.raw), key(who))


def founded(*, recovery=True, **named):
    """alice and bob may use ssh on rover. bob is a second administrator."""
    roster = Branch()
    roster.do(e.Create, "desk", "admins", **named)
    if recovery:
        roster.do(e.Appoint, id_of("paper"), True)
    for group in "ops", "robots":
        roster.do(e.Invite, id_of(group), group, 10, None, **named)
    joins = roster.join("ops", "alice"), roster.join("ops", "bob"), roster.join("robots", "rover")
    roster.accept(*joins, **named)
    roster.do(e.Appoint, id_of("bob"), **named)
    roster.do(e.Grant, "ops", "robots", "ssh", **named)
    return roster


def forks(base=None):
    base = base or founded()
    return base.fork(), base.fork()


def merged(*branches):
    """They must give the same outcome in each order."""
    first, *others = (
        Branch(entry for branch in order for entry in branch.entries)
        for order in itertools.permutations(branches)
    )
    assert all(outcome(each) == outcome(first) for each in others)
    return first
