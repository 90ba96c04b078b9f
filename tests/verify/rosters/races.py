"""Which races a history has, so that a search that stops meeting one fails."""

import itertools

from mobistream.fleet import entries as e
from tests.verify.rosters.machines import FOUNDER
from tests.verify.rosters.verdict import OUSTINGS, among, knowledge

# Each is about two edits of which neither knew of the other.
AT_ONCE = {
    "a grant and its revocation": (e.Grant, e.Revoke, ["source", "target"]),
    "an appointment and an ousting": (e.Appoint, OUSTINGS, ["id"]),
    "two oustings of one id": (OUSTINGS, OUSTINGS, ["id"]),
    "a rename and a removal": (e.Rename, e.Remove, ["id"]),
    "two renames to one name": (e.Rename, e.Rename, ["name"]),
    "two changes of one member": (e.Move, e.Move | e.Rename, ["id"]),
    "a nameserver is added and removed": (e.AddNameserver, e.RemoveNameserver, ["contact"]),
}
CONTESTS = ["cancelled", "expired", "void", "overused", "reserved", "taken", "lost its join"]
RACES = {
    *AT_ONCE,
    *(f"contested: {each}" for each in CONTESTS),
    "two administrators oust each other",
    "an edit and its signer's dismissal",
    "an edit and its signer's removal",
    "an edit and its signer's resignation",
    "a junior ousts the founder",
    "the recovery key ousts",
    "a thief's edit is void",
    "a removed id joins again",
    "a timed grant ends",
    "a restore",
    "an honest robot is contested, and accepted",
}


def races_in(roster, stolen, now):
    knew, edits, races = knowledge(roster), roster.edits, set()

    def at_once(kind, other_kind):
        for one, other in itertools.product(among(edits, kind), among(edits, other_kind)):
            if one is not other and not (knew(one, other) or knew(other, one)):
                yield one.change, other.change

    for race, (*kinds, fields) in AT_ONCE.items():
        for one, other in at_once(*kinds):
            if all(getattr(one, field) == getattr(other, field) for field in fields):
                races.add(race)
    for ousting, edit in at_once(OUSTINGS, e.Change):
        if ousting.id != edit.signer:
            continue
        if ousting.signer == ousting.id:
            races.add("an edit and its signer's resignation")
        elif isinstance(edit, OUSTINGS) and edit.id == ousting.signer:
            races.add("two administrators oust each other")
        else:
            how = "removal" if isinstance(ousting, e.Remove) else "dismissal"
            races.add(f"an edit and its signer's {how}")
    for member, why in itertools.product(roster.members.values(), CONTESTS):
        if member.contested.endswith(why):
            races.add(f"contested: {why}")
    ousters = {each.change.signer for each in among(edits, OUSTINGS, id=FOUNDER)}
    void = {each.change.signer for each in set(edits) - set(roster.state.edits)}
    ends = [each.change.until for each in among(edits, e.NarrowGrant)]
    seen = {
        "a junior ousts the founder": ousters - {FOUNDER, roster.recovery_key},
        "the recovery key ousts": among(edits, OUSTINGS, signer=roster.recovery_key),
        "a thief's edit is void": void & {each.id for each in stolen},
        "a removed id joins again": roster.members.keys() & roster.state.members.removals.keys(),
        "a timed grant ends": any(until and until <= now for until in ends),
    }
    return races | {race for race, is_seen in seen.items() if is_seen}
