"""One random history of a fleet. Honest edits are the real `Admin`'s, and a thief signs at will."""

import contextlib
import functools
import itertools
import random
from collections import Counter
from math import inf
from unittest import mock

from mobistream.fleet import entries as e
from mobistream.fleet.admin import Admin
from mobistream.fleet.entries import SHORT_HASH, Entry, Rejected
from mobistream.fleet.requests import Unreachable
from mobistream.ids import Contact
from tests.verify.rosters import verdict
from tests.verify.rosters.machines import (
    FOUNDER,
    Link,
    Machine,
    Nameserver,
    Nameservers,
    finished,
    key,
    roster_of,
)
from tests.verify.rosters.races import races_in
from tests.verify.rosters.verdict import GROUPS, SERVICES, require

STEPS = 40
NAMES = [f"rover-{number}" for number in range(5)]
CONTACTS = [Contact.parse_nameserver(f"{key(name).id}@{name}.example") for name in "abc"]


def search(seeds):
    """Raise `AssertionError` at the first fault. Otherwise, count the histories with each race."""
    races = Counter()
    for seed in seeds:
        try:
            races.update(Run(seed).play())
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return races


class Run:
    def __init__(self, seed):
        self.random, self.now = random.Random(seed), 1_800_000_000
        self.nameservers = [Nameserver() for _ in range(self.random.choice([1, 2, 2]))]
        self.machines = [Machine(key("desk"))]  # the honest ones
        self.recovery = None  # the machine that has the recovery key
        self.tokens, self.stolen, self.races = [], [], set()
        self.thief = roster_of([])  # It hears of every entry.
        self._keys = (key(f"key {number}") for number in itertools.count())

    def play(self):
        moves = {self.edit: 12, self.join: 6, self.sync: 2, self.meet: 2, self.forge: 5}
        moves |= {self.wait: 1, self.restore: 1, self.steal: 0.7, self.recover: 0.5}
        with (
            mock.patch("time.time", lambda: self.now),
            mock.patch("mobistream.log.warning"),
            # Each machine would repeat this work, which is most of all.
            mock.patch.object(Entry, "parse", functools.cache(Entry.parse)),
            mock.patch.object(Entry, "verify", lambda entry, fleet: entry),
        ):
            self.found()
            for move in self.random.choices(list(moves), list(moves.values()), k=STEPS):
                self.now += 1
                move()
            self.judge()
        return self.races

    def pick(self, choices):
        return self.random.choice(list(choices))

    def chance(self, probability):
        return self.random.random() < probability

    # Honest moves

    def found(self):
        desk, first = self.machines[0], self.nameservers[0]
        creation = e.Create(FOUNDER, (), "desk", "ops", self.now)
        desk.roster.add(Entry.sign(FOUNDER, creation, desk.identity))
        admin = self.admin(desk, first)
        if self.chance(0.75):
            self.make_recovery_key(admin)
        self.tokens.append(token := finished(admin.invite("ops", 3, inf)))
        for name in "bob", "carol":
            self.sign_in(Machine(next(self._keys), token.recovery_hash), token, name, first)
            desk.sync(first)
            finished(admin.appoint(name))
        finished(admin.grant("ops", "robots", ["ssh"]))
        self.tokens.append(finished(admin.invite("robots", 3, 100)))
        for machine, nameserver in itertools.product(self.machines, self.nameservers):
            machine.sync(nameserver)

    def admin(self, machine, nameserver):
        if nameserver:
            machine.sync(nameserver)
        secret = functools.partial(self.random.randbytes, 32)
        nameservers = Nameservers(machine, nameserver)
        return Admin(machine.identity, machine.roster, nameservers, CONTACTS[:1], secret)

    def make_recovery_key(self, admin):
        token = finished(admin.make_recovery_key())
        self.recovery = Machine(token.identity, token.recovery_hash)

    def edit(self):
        if not (admins := [each for each in self.machines if each.id in each.roster.admins]):
            return
        nameserver = self.pick(self.nameservers) if self.chance(0.7) else None
        admin = self.admin(self.pick(admins), nameserver)
        roster, before = admin.roster, len(admin.roster.edits)
        if admin.id not in roster.admins or not roster.members:
            return
        with contextlib.suppress(ValueError, Unreachable):  # as the command would refuse
            self.command(admin)
            if nameserver and len(roster.edits) > before + 1 and admin.id in roster.admins:
                verdict.check_upkeep(roster, self.now)

    def command(self, admin):
        roster, pick = admin.roster, self.pick
        member, other = pick(sorted(roster.members)), pick(roster.admins)
        contested = sorted(id for id, each in roster.members.items() if each.contested)
        sides = pick([*GROUPS, member]), pick(GROUPS)
        held = [(each.source, each.target) for each in roster.grants()]
        services = pick([[], *([each] for each in SERVICES)])
        terms = pick([(1, inf), (1, 100), (2, 100), (3, inf), (1, inf, pick(NAMES))])
        commands = [
            *[(admin.invite, pick(GROUPS), *terms)] * 3,
            *[(admin.cancel, pick(self.tokens[-3:]).identity.id)] * 2,
            *[(admin.remove, member, self.chance(0.3))] * 2,
            *[(admin.rename, member, pick(NAMES))] * 2,
            *[(admin.grant, *sides, services, pick([inf, 100]))] * 3,
            *[(admin.revoke, *pick(held or [sides]), services)] * 2,
            *[(admin.accept, id) for id in contested[:2]],
            *[(admin.appoint, member)] * 2,
            (admin.dismiss, other),
            (admin.remove, other),
            (admin.move, member, pick(GROUPS)),
            (admin.add_nameserver, pick(CONTACTS[:2])),
            (admin.remove_nameserver, str(pick(CONTACTS[:2]))),
        ]
        method, *arguments = pick(commands)
        if not self.recovery and self.chance(0.03):
            self.make_recovery_key(admin)
        elif (result := finished(method(*arguments))) and method == admin.invite:
            self.tokens.append(result)

    def recover(self):
        if not self.recovery:
            return
        admin = self.admin(self.recovery, nameserver := self.pick(self.nameservers))
        roster = admin.roster
        if roster.recovery_key != admin.id or not roster.members:
            return
        last_good = self.pick([None, None, self.pick(roster.state.edits).hash.hex()])
        is_current = roster.cursor == nameserver.roster.cursor
        for lost in roster.admins[:1]:
            with contextlib.suppress(ValueError):
                finished(admin.remove(lost, keep_until=last_good))
            if is_current and nameserver.roster.recovery_key == admin.id and not last_good:
                require(roster.was_removed(lost), "the recovery key can't remove the most senior")
        with contextlib.suppress(ValueError):
            finished(admin.appoint(self.pick(self.machines).id))

    def join(self):
        token = self.pick(self.tokens[-3:])
        removed = [each for each in self.machines if each.roster.was_removed(each.id)]
        machine = Machine(next(self._keys), token.recovery_hash)
        if removed and self.chance(0.3):
            machine = self.pick(removed)
        name = token.name or self.pick([*NAMES, f"spare-{self.now % 1000}"])
        self.sign_in(machine, token, name, self.pick(self.nameservers))

    def sign_in(self, machine, token, name, nameserver):
        link = Link(nameserver, machine.id)
        join = token.sign_join(machine.identity, name, nameserver.roster.parents)
        if not link.offer(join).refusal:
            finished(link.fetch(machine.roster))
            self.machines += [machine] * (machine not in self.machines)

    def sync(self):
        self.pick(self.machines).sync(self.pick(self.nameservers))

    def meet(self):
        one, other = self.pick(self.machines), self.pick(self.machines)
        one.tell(other)
        other.tell(one)

    def wait(self):
        self.now += 100

    def restore(self):
        nameserver = self.pick(self.nameservers)
        count = len(nameserver.roster.entries)
        nameserver.restore(self.pick([0, *range(max(count - 8, 0), count)]))
        self.races.add("a restore")

    # The thief, who has every token

    def steal(self):
        if len(self.machines) > 2:
            self.machines.remove(machine := self.pick(self.machines[:5]))
            self.stolen.append(machine.identity)

    def overhear(self):
        for each in *self.nameservers, *self.machines:
            for entry in each.roster.entries:
                self.thief.add(entry)

    def forge(self):
        self.overhear()
        roster, pick = self.thief, self.pick
        parents = pick(
            [roster.parents, (pick(roster.edits).hash,), (pick(roster.edits[-6:]).hash,)]
        )
        signers = [each for each in self.stolen if each.id in verdict.appointed(roster)]
        if signers and self.chance(0.6):
            entry = self.forged_edit(sender := pick(signers), parents)
        else:
            sender = pick([next(self._keys)] * 3 + self.stolen[-2:])
            entry = pick(self.tokens).sign_join(sender, pick([*NAMES, "bob", "spare"]), parents)
            self.stolen += [sender] * (sender not in self.stolen)
            if self.chance(0.2):
                entry = Entry.sign(FOUNDER, e.Appeal(sender.id, (), entry.raw), sender)
        with contextlib.suppress(Rejected):
            roster.add(entry)
        # A stolen key that is still a member's gets anything past the screening.
        sender, entries = pick([sender, pick(self.stolen)]).id, pick([[entry], roster.entries])
        if self.chance(0.3):
            pick(self.machines).hear(sender, entries)
        else:
            link = Link(pick(self.nameservers), sender)
            for each in entries:
                link.offer(each)

    def forged_edit(self, signer, parents):
        pick, roster = self.pick, self.thief
        victim, accomplice = pick(self.machines).id, pick(self.stolen).id
        joins = tuple(each.hash[:SHORT_HASH] for each in roster.entries if not each.is_edit)
        kind, *fields = pick(
            [
                (e.Remove, victim),
                (e.Remove, pick(sorted(verdict.appointed(roster)))),
                (e.Dismiss, pick(sorted(verdict.appointed(roster)))),
                (e.Appoint, accomplice, self.chance(0.3)),
                (e.Invite, pick(self.tokens).identity.id, "ops", 9, None),
                (e.Cancel, pick(self.tokens).identity.id),
                (e.Grant, pick(GROUPS), pick(GROUPS), None),
                (e.Revoke, "ops", "robots", None),
                (e.AcceptJoins, joins[-2:]),
                (e.Rename, accomplice, pick(NAMES), None),
                (e.Move, accomplice, "ops"),
                (e.AddNameserver, str(pick(CONTACTS))),
            ]
        )
        return Entry.sign(FOUNDER, kind(signer.id, parents, *fields, at=self.now), signer)

    # The end

    def judge(self):
        self.overhear()
        for each in self.pick(self.machines), self.pick(self.nameservers):
            verdict.check_rules(each.roster, self.now)
        verdict.check_rules(self.thief, self.now)
        self.races |= races_in(self.thief, self.stolen, self.now)
        self.races |= verdict.check_any_order(self.thief, self.random)
        self.exchange()
        self.races |= verdict.check_agreement(self.machines, self.nameservers)
        self.accept_the_contested()

    def exchange(self):
        everyone, before = [*self.machines, *self.nameservers], None
        while before != (before := [each.roster.cursor for each in everyone]):
            for machine, nameserver in itertools.product(self.machines, self.nameservers):
                if machine.roster.cursor != nameserver.roster.cursor:
                    machine.sync(nameserver)
            for one, other in itertools.permutations(self.machines, 2):
                if one.roster.cursor != other.roster.cursor:
                    one.tell(other)

    def accept_the_contested(self):
        nameserver = self.nameservers[0]
        roster, honest = nameserver.roster, {each.id: each for each in self.machines}
        for id in sorted(honest.keys() & roster.members.keys()):
            admins = [honest[each] for each in roster.admins if each in honest]
            if admins and roster.members[id].contested and id != admins[0].id:
                admin = self.admin(admins[0], nameserver)
                if admin.roster.state.edits == roster.state.edits and id in admin.roster.members:
                    finished(admin.accept(id))
                    require(not roster.members[id].contested, "an honest robot can't be accepted")
                    self.races.add("an honest robot is contested, and accepted")
