"""What must hold of a roster, said without the code under test, and as simply as it can be."""

import contextlib
import functools
import itertools

from mobistream.fleet import entries as e
from mobistream.fleet.entries import SHORT_HASH, Rejected
from mobistream.fleet.roster import Roster
from mobistream.fleet.screening import vouches
from tests.verify.rosters.machines import FOUNDER, roster_of

GROUPS, SERVICES = ["ops", "robots"], ["ssh", "web"]
OUSTINGS = e.Remove | e.Dismiss


def require(condition, complaint):
    if not condition:
        raise AssertionError(complaint)


def outcome(roster):
    members = roster.state.members
    names = {each.change.name for each in roster.entries if getattr(each.change, "name", None)}
    return {
        "members": {id: (m.name, m.group, bool(m.contested)) for id, m in roster.members.items()},
        "names": {name: id for name in names if (id := members.id_of(name))},
        "administrators": roster.admins,
        "grants": {
            (each.source, each.target, each.service, each.until) for each in roster.grants()
        },
        "nameservers": roster.state.nameservers,
    }


def appointed(roster):
    return {FOUNDER, *(each.change.id for each in among(roster.edits, e.Appoint))}


def among(entries, kind, **fields):
    return [
        each
        for each in entries
        if isinstance(each.change, kind)
        if all(getattr(each.change, name) == value for name, value in fields.items())
    ]


def knowledge(roster):
    """Gives `knew(entry, edit)`, which searches the parents."""
    parents = {edit.hash: edit.change.parents for edit in roster.edits}

    @functools.cache
    def past(hashes):
        return set(hashes).union(*(past(parents[each]) for each in hashes))

    return lambda entry, edit: edit.hash in past(entry.change.parents)


# Safety


def check_rules(roster, now):
    """Which edits count is checked first, and the other checks build on that."""
    knew = knowledge(roster)
    _check_edits(roster, knew)
    _check_administrators(roster, knew)
    _check_members(roster, knew)
    _check_grants(roster, knew, now)
    edits = roster.state.edits
    for contact, is_added in roster.state.nameservers.items():
        additions = among(edits, e.AddNameserver, contact=str(contact))
        removals = among(edits, e.RemoveNameserver, contact=str(contact))
        stands = any(all(knew(each, removal) for removal in removals) for each in additions)
        require(is_added == stands, "a nameserver that was removed is back")


def _check_edits(roster, knew):
    edits, recovery_key, admins = roster.state.edits, roster.recovery_key, appointed(roster)
    counted, oustings = {each.hash for each in edits}, among(edits, OUSTINGS)
    terms = among(edits, e.Appoint, recovery=False)
    terms += [each for each in edits if each.hash[:SHORT_HASH] == roster.recovery_hash]
    for edit in roster.edits:
        change, signer = edit.change, edit.change.signer
        own_terms = [each for each in among(terms, e.Appoint, id=signer) if knew(edit, each)]
        own_oustings = among(oustings, OUSTINGS, id=signer)
        was_appointed = own_terms or signer == FOUNDER
        if isinstance(change, OUSTINGS) and change.id in admins:
            is_senior = signer == recovery_key or (signer == FOUNDER and not own_oustings)
            is_due = was_appointed and is_senior and change.id not in (signer, recovery_key)
            require(edit.hash in counted or not is_due, "a senior's ousting is void")
        elif edit.hash not in counted:
            is_unopposed = all(knew(each, edit) for each in own_oustings)
            require(not (was_appointed and is_unopposed), "an administrator's edit is void")
        elif edit.hash[:SHORT_HASH] != roster.recovery_hash:
            require(was_appointed, "an edit counts without an appointment")
            is_kept = any(knew(each, edit) for each in own_oustings)
            narrows = isinstance(change, e.Revoke | e.Cancel | e.Remove)
            for ousting in own_oustings:
                is_back = any(knew(each, ousting) for each in own_terms)
                is_late = isinstance(ousting.change, e.Dismiss) and not knew(edit, ousting)
                is_due = is_kept or is_back or (is_late and narrows)
                require(is_due, "a former administrator's edit counts")


def _check_administrators(roster, knew):
    edits, recovery_key = roster.state.edits, roster.recovery_key
    require(roster.admins or recovery_key or not edits, "nobody can edit")
    for id in roster.admins:
        terms = among(edits, e.Appoint, id=id)
        for ousting in among(edits, OUSTINGS, id=id):
            require(any(knew(each, ousting) for each in terms), "an ousted id is an administrator")
    if recovery_key:
        naming = among(edits, e.Appoint, id=recovery_key, recovery=True)[0]
        may_oust = any(
            each.change.signer in (FOUNDER, recovery_key) or knew(naming, each)
            for each in among(roster.edits, OUSTINGS, id=FOUNDER)
        )
        require(may_oust or roster.admins[:1] == [FOUNDER], "a junior has ousted the founder")


def _check_members(roster, knew):
    edits = roster.state.edits
    appealed = {each.join.hash for each in among(roster.entries, e.Appeal)}
    for id, member in roster.members.items():
        require(roster.id_of(member.name) == id, "two members have one name")
        join = roster.state.members.claims[id].entry
        invite = member.invitation and roster.invitations[member.invitation].entry
        for removal in among(edits, e.Remove, id=id):
            is_new = invite and (knew(join, removal) or knew(invite, removal))
            is_new = is_new and removal.change.invitation != member.invitation
            require(is_new, "a removed id is a member")
        if member.contested or not invite:
            continue
        if any(join.hash[:SHORT_HASH] in each.change.joins for each in among(edits, e.AcceptJoins)):
            continue
        joins = among(roster.entries, e.Join, signer=member.invitation)
        users = {each.change.id for each in joins if each.hash not in appealed}
        require(invite in edits, "a void invitation admits")
        require(not among(edits, e.Cancel, id=member.invitation), "an ended invitation admits")
        require(len(users) <= invite.change.uses, "an overused invitation admits")
        require(join.hash not in appealed, "an appeal admits")
        name = member.name
        is_given = invite.change.name == name or among(edits, e.Rename, id=id, name=name)
        reserving = among(edits, e.Remove | e.Rename, name=name) + among(
            edits, e.Rename, former=name
        )
        require(is_given or not reserving, "a reserved name is taken")


def _check_grants(roster, knew, now):
    edits, standing = roster.state.edits, []
    for grant in among(edits, e.Grant):
        source, target, service = grant.change.source, grant.change.target, grant.change.service
        revocations = among(edits, e.Revoke, source=source, target=target)
        undoing = [each for each in revocations if each.change.service in (None, service)]
        undoing += among(edits, e.Remove, id=source) + among(edits, e.Remove, id=target)
        until = getattr(grant.change, "until", None)
        if all(knew(grant, each) for each in undoing) and (until is None or now < until):
            standing.append(grant.change)
    members = roster.members.values()
    for one, other, service in itertools.product(members, members, SERVICES):
        is_granted = not one.contested and any(
            each.source in (one.id, one.group)
            and each.target in (other.id, other.group)
            and each.service in (None, service)
            for each in standing
        )
        require(roster.allows(one.id, other.id, service) == is_granted, "access is not as granted")


def check_upkeep(roster, now):
    """Once an administrator has edited, an invitation that has expired admits nobody anywhere."""
    for each in roster.invitations.values():
        is_over = each.ending or len(each.used_by) >= each.terms.uses
        require(is_over or now < (each.terms.expires or now + 1), "an expired invitation is open")


# Convergence


def first_to_arrive(*rosters):
    """The documented cases, if any, in which these rosters have let arrival decide differently."""

    def resignations(roster):
        own = [
            each for each in among(roster.edits, OUSTINGS) if each.change.id == each.change.signer
        ]
        return [each.hash for each in sorted(own, key=lambda each: each.change.id)]

    if len({each.recovery_key for each in rosters}) > 1:
        return {"arrival decides: the recovery key"}
    for one, other in itertools.combinations(map(resignations, rosters), 2):
        if [each for each in one if each in other] != [each for each in other if each in one]:
            return {"arrival decides: two resignations"}
    return set()


def check_any_order(roster, random):
    """The copy works out its state as entries come, which must give what all at once do."""
    copy, waiting = Roster(FOUNDER), list(roster.entries)
    while waiting:
        random.shuffle(waiting)
        waiting.sort(key=lambda each: not each.is_edit and random.random() < 0.8)
        for entry in waiting:
            with contextlib.suppress(Rejected):
                state = copy.state
                copy.add(entry)
                if state and state is copy.state:
                    afresh = roster_of(copy.entries)
                    require(
                        outcome(copy) == outcome(afresh), "an entry is judged differently afresh"
                    )
        waiting = [each for each in waiting if each not in copy]
    if outcome(copy) != outcome(roster):
        require(cases := first_to_arrive(copy, roster), "the order of arrival matters")
        return cases
    return set()


def check_agreement(machines, nameservers):
    """After they have all exchanged entries. Give the documented exceptions that it has met."""
    rosters = [each.roster for each in (*machines, *nameservers)]
    if cases := first_to_arrive(*rosters):
        return cases
    whole = roster_of(entry for roster in rosters for entry in roster.entries)
    if not (vouching := [each for each in machines if vouches(whole, each.id)]):
        return {"no honest member is left to vouch"}
    common = nameservers[0].roster
    if any(outcome(each.roster) != outcome(common) for each in (*vouching, *nameservers)):
        pairs = itertools.product(vouching, nameservers)
        require(any(itertools.starmap(_is_screened, pairs)), "honest members disagree")
        return {"screened: an edit of one who is no administrator there"}
    for each in machines:
        if not (each.id in common.members or common.was_removed(each.id)):
            cases.add(_why_stranded(each, common))
    return cases


def _is_screened(machine, nameserver):
    """Has it an edit that only another member can give that nameserver?"""
    roster = nameserver.roster
    lacking = [edit.change for edit in machine.roster.edits if edit not in roster]
    return any(
        (each.signer in roster.state.former_admins or isinstance(each, OUSTINGS))
        and (each.signer == machine.id or not vouches(roster, machine.id))
        for each in lacking
    )


def _why_stranded(machine, roster):
    lost = {edit.change.signer for edit in machine.roster.edits if edit not in roster}
    if lost & roster.state.former_admins:
        return "stranded: its join needs a former administrator's lost edit"
    invitation = machine.roster.members[machine.id].invitation
    used = among([each.join for each in roster.entries], e.Join, signer=invitation)
    room = 2 * roster.invitations[invitation].terms.uses + 8
    require(len(used) >= room, "an honest robot is stranded")
    return "stranded: others have used up the appeals"
