"""Each clause of the rules in docs/spec/fleet-protocol.md. `merged` tries each order of arrival."""

import time

import pytest

from mobistream.fleet import entries as e
from mobistream.fleet import screening
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.members import name_with_id
from mobistream.fleet.roster import CLOCK_TOLERANCE
from mobistream.ids import Contact
from mobistream.protocol.codec import pack
from tests.fleet.branches import FOUNDER, Branch, appeal, forks, founded, id_of, key, merged

ALICE, BOB, ROVER = map(id_of, ["alice", "bob", "rover"])
WEB = e.Grant, "ops", "robots", "web"
REVOKE_SSH = e.Revoke, "ops", "robots", "ssh"


def padded(roster, by="bob"):
    """Its next edit comes late in the order."""
    for number in range(3):
        roster.do(e.Grant, "a", "b", f"s{number}", by=by)
    return roster


def has_web(roster):
    return roster.lets("alice", service="web")


# Rule 1


def test_an_entry_signed_for_another_fleet_or_by_another_key_is_refused():
    change = e.Grant(FOUNDER, (), "ops", "robots", None)
    for entry in Entry.sign(BOB, change, key("desk")), Entry.sign(FOUNDER, change, key("bob")):
        with pytest.raises(Rejected, match="bad signature"):
            entry.verify(FOUNDER)


def test_an_entry_needs_its_parents_and_a_join_its_invitation():
    ours, theirs = forks()
    with pytest.raises(Rejected, match="missing"):
        ours.add(padded(theirs).sign(*WEB))
    with pytest.raises(Rejected, match="unknown"):
        ours.join("no such token", "carol")


def test_an_edit_needs_an_appointed_signer_and_a_parent():
    with pytest.raises(Rejected, match="not signed by an administrator"):
        founded().do(*WEB, by="alice")
    with pytest.raises(Rejected, match="creation"):
        Branch().do(*WEB)


def test_another_creation_brings_nobody_back():
    (roster := founded()).remove("desk", by="paper")
    roster.add(Branch().sign(e.Create, "boss", "ops"))
    roster.do(e.Create, "boss", "ops", by="bob")
    assert not roster.member("desk") and not roster.id_of("boss")


# Rule 2


def test_a_term_is_only_for_the_edits_that_follow_its_appointment():
    ours, theirs = forks()
    ours.do(e.Appoint, ALICE)
    ours.add(theirs.sign(*WEB, by="alice"))
    assert not has_web(ours)
    ours.do(*WEB, by="alice")
    assert has_web(ours)


def test_a_void_appointment_starts_no_term():
    ours, theirs = forks()
    ours.do(e.Dismiss, BOB)
    theirs.do(e.Appoint, ALICE, by="bob")
    theirs.do(*WEB, by="alice")
    roster = merged(ours, theirs)
    assert roster.is_led_by("desk") and not has_web(roster)


def test_an_ousting_ends_each_term_whose_appointment_does_not_follow_it():
    ours, theirs = forks()
    ours.remove("alice")
    padded(theirs).do(e.Appoint, ALICE, by="bob")
    assert merged(ours, theirs).is_led_by("desk", "bob")
    ours.do(e.Dismiss, BOB)
    ours.do(e.Appoint, BOB)
    assert ours.is_led_by("desk", "bob")


def test_a_void_resignation_does_not_end_a_later_term():
    ours, theirs = forks()
    ours.do(e.Dismiss, BOB)
    theirs.do(e.Dismiss, BOB, by="bob")
    (roster := merged(ours, theirs)).do(e.Appoint, BOB)
    assert roster.is_led_by("desk", "bob")


# Rule 3


def test_an_ousting_of_a_senior_is_void():
    (roster := founded()).do(e.Appoint, ALICE)
    roster.remove("bob", by="alice")
    roster.remove("desk", by="bob")
    roster.do(e.Dismiss, id_of("paper"))
    assert roster.is_led_by("desk", "bob", "alice") and roster.member("desk")
    roster.remove("desk", by="paper")
    roster.remove("alice", by="bob")
    assert roster.is_led_by("bob")


@pytest.mark.parametrize("recovery", [True, False])
def test_of_two_that_oust_each_other_the_senior_stays(recovery):
    ours, theirs = forks(founded(recovery=recovery))
    padded(ours, "desk").remove("bob")
    theirs.remove("desk", by="bob")
    roster = merged(ours, theirs)
    assert roster.is_led_by("desk") and roster.member("desk")


def test_an_id_with_two_terms_resigns_only_if_it_knows_of_the_senior_one():
    ours, theirs = forks()
    ours.do(e.Appoint, ALICE)
    padded(theirs).do(e.Appoint, ALICE, by="bob")
    theirs.remove("alice", by="alice")
    roster = merged(ours, theirs)
    assert roster.member("alice") and ALICE in roster.admins
    roster.remove("alice", by="alice")
    assert not roster.member("alice") and ALICE not in roster.admins


# Rule 4


def test_a_removed_administrator_keeps_only_the_edits_that_its_removal_follows():
    (base := founded()).do(*WEB, by="bob")
    ours, theirs = forks(base)
    removal = ours.remove("bob")
    theirs.do(*REVOKE_SSH, by="bob")
    theirs.do(e.Invite, id_of("mine"), "ops", 1, None, by="bob")
    theirs.join("mine", "thief")
    roster = merged(ours, theirs)
    assert has_web(roster) and roster.lets("alice")
    assert roster.member("thief").contested == "its invitation is void"
    assert roster.parents == (removal.hash,)


def test_a_dismissed_administrator_also_keeps_what_it_took_from_ordinary_members_meanwhile():
    (base := founded()).do(e.Appoint, ALICE)
    ours, theirs = forks(base)
    ours.do(e.Dismiss, BOB)
    theirs.do(e.Grant, "ops", "admins", None, by="bob")
    theirs.do(e.Cancel, id_of("ops"), by="bob")
    theirs.do(*REVOKE_SSH, by="bob")
    theirs.remove("rover", by="bob")
    theirs.remove("alice", by="bob")
    roster = merged(ours, theirs)
    assert not roster.grants() and roster.invitations[id_of("ops")].ending
    assert roster.member("alice") and not roster.member("rover")


def test_a_dismissed_administrator_that_knows_of_it_takes_nothing():
    (roster := founded()).do(e.Dismiss, BOB)
    roster.do(*REVOKE_SSH, by="bob")
    assert roster.lets("alice")


def test_even_a_junior_can_stop_one_that_has_resigned_from_taking_away():
    ours, thief = forks()
    ours.do(e.Dismiss, FOUNDER)
    ours.remove("desk", by="bob")
    thief.remove("rover")
    assert merged(ours, thief).member("rover")


def test_that_holds_also_for_an_edit_that_knew_of_the_removal_and_not_of_the_resignation():
    ours, theirs = forks()
    ours.do(e.Dismiss, FOUNDER)
    removal = theirs.remove("desk", by="bob")
    theirs.add(Entry.sign(FOUNDER, e.Remove(FOUNDER, (removal.hash,), ROVER, at=1), key("desk")))
    assert merged(ours, theirs).member("rover")


def test_a_void_appointment_does_not_undo_a_dismissed_administrators_removal():
    ours, theirs = forks()
    ours.do(e.Dismiss, BOB)
    theirs.remove("rover", by="bob")
    theirs.do(e.Appoint, ROVER, by="bob")
    assert not merged(ours, theirs).member("rover")


# Rule 5


def test_only_the_most_senior_names_the_recovery_key_which_is_no_member():
    (roster := founded(recovery=False)).do(e.Appoint, id_of("forged"), True, by="bob")
    assert roster.recovery_key is None
    roster.do(e.Appoint, id_of("paper"), True)
    assert roster.recovery_key == id_of("paper") and not roster.member("paper")


def test_a_junior_ousts_a_senior_until_there_is_a_recovery_key_which_makes_that_final():
    ours, thief = forks(founded(recovery=False))
    ours.remove("desk", by="bob")
    assert ours.is_led_by("bob")
    ours.do(e.Appoint, id_of("paper"), True, by="bob")
    ours.add(thief.remove("bob"))
    assert ours.is_led_by("bob") and not ours.member("desk")


def test_a_senior_that_a_junior_has_ousted_gains_nothing_by_resigning():
    ours, thief = forks(founded(recovery=False))
    ours.remove("desk", by="bob")
    thief.do(*WEB)
    thief.do(e.Dismiss, FOUNDER)
    assert not has_web(merged(ours, thief))


def test_if_the_last_administrators_resign_at_once_one_stays_and_can_name_a_recovery_key():
    ours, theirs = forks(founded(recovery=False))
    ours.remove("desk")
    padded(theirs).remove("bob", by="bob")
    roster = merged(ours, theirs)
    assert roster.is_led_by("bob") and roster.member("bob")
    roster.do(e.Appoint, id_of("paper"), True, by="bob")
    assert roster.recovery_key == id_of("paper") and roster.is_led_by("bob")


# Rule 6


def test_a_removed_id_returns_only_by_another_invitation_and_knowing_of_its_removal():
    ours, theirs = forks()
    ours.remove("alice")
    ours.join("ops", "alice", "again")
    theirs.join("robots", "alice", "early")
    roster = merged(ours, theirs)
    assert not roster.member("alice")
    roster.do(e.Invite, id_of("new"), "ops", 1, None)
    roster.add(theirs.sign_join("new", "alice", "back"))
    assert roster.member("alice").name == "back" and roster.lets("alice")


def test_a_removal_uses_up_the_invitation_where_the_join_was_withheld():
    (base := founded()).do(e.Invite, id_of("once"), "ops", 1, None)
    ours, device = forks(base)
    ours.join("once", "carol")
    device.add(ours.remove("carol"))
    device.join("once", "thief")
    assert device.member("thief").contested == "its invitation is overused"


def test_of_an_ids_joins_an_accepted_one_stands_then_an_uncontested_one_then_the_lowest():
    ours, theirs = forks()
    joins = ours.join("ops", "carol"), theirs.join("robots", "carol")
    lowest, highest = (each.change.signer for each in sorted(joins, key=lambda each: each.hash))
    roster = merged(ours, theirs)
    assert roster.member("carol").invitation == lowest
    roster.do(e.Cancel, lowest)
    assert roster.member("carol").invitation == highest
    roster.accept(min(joins, key=lambda each: each.hash))
    assert roster.member("carol").invitation == lowest


# Rule 7


def test_the_last_rename_and_move_stand():
    ours, theirs = forks()
    for roster, word in (ours, "early"), (padded(theirs), "late"):
        roster.do(e.Rename, ROVER, word, "rover")
        roster.do(e.Move, ROVER, word)
    member = (roster := merged(ours, theirs)).member("rover")
    assert (member.name, member.group) == ("late", "late") and roster.id_of("rover") == ROVER


def test_a_rename_or_move_does_not_outlast_a_removal():
    (roster := founded()).do(e.Rename, ROVER, "old", "rover")
    roster.do(e.Move, ROVER, "admins")
    roster.remove("rover")
    roster.join("ops", "rover", "back")
    assert (roster.member("rover").name, roster.member("rover").group) == ("back", "ops")
    assert not roster.id_of("old") and not roster.id_of("rover")


@pytest.mark.parametrize(
    "edit",
    [
        (e.Remove, id_of("gone"), None, "nas"),
        (e.Rename, ROVER, "other", "nas"),
        (e.Invite, id_of("unused"), "ops", 1, None, "nas"),
    ],
)
def test_only_an_invitation_for_a_reserved_name_gives_it(edit):
    (roster := founded()).do(*edit)
    roster.join("ops", "thief", "nas")
    assert roster.member("thief").contested == "its name is reserved"
    roster.do(e.Invite, id_of("named"), "ops", 1, None, "nas")
    roster.join("named", "spare", "nas")
    assert roster.id_of("nas") == id_of("spare") and roster.lets("spare")


def test_an_invitation_for_a_name_gives_no_other_and_reserves_it_until_it_is_cancelled():
    (roster := founded()).do(e.Invite, id_of("named"), "ops", 1, None, "nas")
    roster.join("named", "thief")
    assert not roster.lets("thief")
    roster.do(e.Cancel, id_of("named"))
    roster.join("ops", "nas")
    assert roster.lets("nas")


def test_a_member_that_is_renamed_and_removed_at_once_leaves_both_names_reserved():
    ours, theirs = forks()
    ours.remove("alice")
    theirs.do(e.Rename, ALICE, "boss", "alice", by="bob")
    (roster := merged(ours, theirs)).join("ops", "thief", "boss")
    assert roster.id_of("boss") is None and not roster.lets("thief")


# Rule 8


@pytest.mark.parametrize(("expired", "word"), [(False, "cancelled"), (True, "expired")])
def test_a_join_that_missed_the_end_of_its_invitation_reaches_nobody_until_accepted(expired, word):
    (base := founded()).do(e.Grant, "ops", "ops", "ssh")
    ours, theirs = forks(base)
    ours.do(e.Cancel, id_of("ops"), expired)
    join, roster = theirs.join("ops", "carol"), merged(ours, theirs)
    assert roster.member("carol").contested == f"its invitation is {word}"
    assert roster.lets("alice", "carol") and not roster.lets("carol", "alice")
    roster.accept(join)
    assert roster.lets("carol", "alice") and roster.member("carol").name == "carol"


def test_overuse_contests_all_of_an_invitations_joins_but_the_accepted():
    (base := founded()).do(e.Invite, id_of("once"), "ops", 1, None)
    ours, theirs = forks(base)
    join, _ = ours.join("once", "carol"), theirs.join("once", "thief")
    roster = merged(ours, theirs)
    assert not roster.lets("carol") and not roster.lets("thief")
    roster.accept(join)
    assert roster.lets("carol") and not roster.lets("thief")


def test_an_appeal_is_contested_and_is_no_use_of_its_invitation_with_or_without_its_join():
    (base := founded()).do(e.Invite, id_of("once"), "ops", 1, None)
    robot, nameserver = forks(base)
    join = robot.join("once", "carol")
    nameserver.join("once", "dave")
    nameserver.add(appeal(join, "carol"))
    for roster in nameserver, merged(robot, nameserver):
        assert roster.lets("dave") and roster.member("carol").contested
        roster.accept(join)
        assert roster.lets("carol")


# Rule 9


def test_a_name_goes_to_the_only_one_accepted_and_the_others_get_their_ids_added():
    ours, theirs = forks()
    join, _ = ours.join("ops", "carol", "nas"), theirs.join("ops", "dave", "nas")
    roster = merged(ours, theirs)
    assert roster.id_of("nas") is None and not roster.lets("carol")
    roster.accept(join)
    assert roster.id_of("nas") == id_of("carol") and not roster.lets("dave")
    assert roster.member("dave").name == name_with_id("nas", id_of("dave"))


def test_two_that_were_accepted_at_once_keep_their_access_and_a_rename_settles_the_name():
    ours, theirs = forks()
    ours.accept(ours.join("ops", "carol", "nas"))
    theirs.accept(theirs.join("ops", "dave", "nas"), by="bob")
    roster = merged(ours, theirs)
    assert roster.id_of("nas") is None
    assert roster.lets("carol") and roster.lets("dave")
    for who in "carol", "dave":
        roster.do(e.Rename, id_of(who), "nas", None)
        assert roster.id_of("nas") == id_of(who)


# Rule 10


def test_a_grant_covers_only_members_of_its_groups_or_with_its_ids():
    (roster := founded()).do(e.NarrowGrant, ALICE, FOUNDER, None)
    assert roster.lets("alice", "desk", "any") and not roster.lets("bob", "desk")
    assert roster.lets("bob", service="SSH") and not roster.lets("bob", service="web")
    assert not roster.lets("stranger") and not roster.lets("rover", "alice")


@pytest.mark.parametrize("service", ["ssh", None])
def test_a_revocation_beats_a_grant_that_did_not_know_of_it_however_long_its_branch(service):
    ours, theirs = forks()
    ours.do(e.Revoke, "ops", "robots", service)
    padded(theirs).do(e.Grant, "ops", "robots", "SSH", by="bob")
    roster = merged(ours, theirs)
    assert not roster.lets("alice")
    roster.do(e.Grant, "ops", "robots", "ssh")
    assert roster.lets("alice")


def test_a_grant_to_an_id_does_not_outlast_its_removal():
    (roster := founded()).do(e.NarrowGrant, ROVER, FOUNDER, None)
    roster.remove("rover")
    roster.join("ops", "rover", "back")
    assert roster.member("rover") and not roster.lets("rover", "desk")


def test_a_nameservers_removal_beats_an_addition_that_did_not_know_of_it():
    old, new = (Contact.parse_nameserver(f"{id_of(each)}@{each}.example") for each in "ab")
    ours, theirs = forks()
    ours.do(e.RemoveNameserver, str(new))
    padded(theirs).do(e.AddNameserver, str(new), by="bob")
    roster = merged(ours, theirs)
    assert roster.nameservers([old, new]) == [old]
    roster.do(e.AddNameserver, str(new))
    assert roster.nameservers([old]) == [old, new]


# Rule 11

NOW = 1_800_000_000


@pytest.fixture
def set_clock(monkeypatch):
    return lambda now: monkeypatch.setattr(time, "time", lambda: now)


@pytest.fixture
def timed(set_clock):
    set_clock(NOW)
    (roster := founded()).do(e.NarrowGrant, "ops", "robots", "web", until=NOW + 60)
    assert has_web(roster)
    return roster


def test_a_grant_ends_by_the_devices_clock_and_a_reset_does_not_revive_it(timed, set_clock):
    set_clock(NOW + 60)
    assert not has_web(timed) and timed.end_grants()
    set_clock(NOW)
    assert not has_web(timed)


async def test_a_grant_ends_by_a_nameservers_clock(timed):
    timed.clock.tell(NOW + 61)
    assert not has_web(timed)


def test_a_grant_ends_by_the_date_of_an_edit_only_if_that_follows_it(timed):
    timed.do(e.AcceptJoins, (), at=NOW + 100)
    assert not has_web(timed)
    timed.do(e.NarrowGrant, "ops", "robots", "web", until=NOW + 60)
    assert has_web(timed)


def test_a_timed_grant_gives_nothing_while_the_clock_is_far_behind_its_date(timed, set_clock):
    set_clock(NOW - CLOCK_TOLERANCE - 1)
    assert not has_web(timed) and timed.lets("alice") and not timed.end_grants()
    set_clock(NOW - CLOCK_TOLERANCE)
    assert has_web(timed)


# Where the first to arrive stands


def test_of_two_recovery_keys_a_device_keeps_that_of_its_token_or_else_the_first():
    ours, thief = forks(founded(recovery=False))
    ours.do(e.Appoint, id_of("paper"), True)
    thief.do(e.Appoint, id_of("forged"), True)
    entries = *thief.entries, *ours.entries
    assert Branch(entries).recovery_key == id_of("forged")
    assert Branch(entries, ours.recovery_hash).recovery_key == id_of("paper")


def test_a_key_that_has_resigned_cannot_resign_again_further_back():
    ours, thief = forks()
    ours.remove("alice", by="bob")
    ours.remove("bob", by="bob")
    ours.add(thief.remove("bob", by="bob"))
    assert not ours.member("alice")


def test_after_an_undated_cancel_a_device_keeps_the_joins_that_it_had_and_refuses_others():
    (roster := founded()).join("ops", "carol")
    late = roster.sign_join("ops", "dave")
    roster.do(e.Cancel, id_of("ops"), at=0)
    with pytest.raises(Rejected, match="cancelled"):
        roster.add(late)
    assert roster.lets("carol")


@pytest.mark.parametrize("recovery", [False, True])
def test_an_undated_ousting_keeps_what_came_first_unless_a_recovery_key_is_older(recovery):
    ours, theirs = forks(founded(recovery=recovery, at=0))
    ours.do(e.Remove, BOB, at=0)
    theirs.do(*WEB, by="bob", at=0)
    assert has_web(theirs.fork().take(ours.entries)) != recovery
    assert not has_web(ours.take(theirs.entries))


def test_an_undated_removal_frees_the_name_for_a_join_that_follows_it():
    early = (roster := founded()).sign_join("robots", "thief", "rover")
    roster.do(e.Remove, ROVER, at=0)
    roster.add(early)
    roster.join("robots", "spare", "rover")
    assert roster.id_of("rover") == id_of("spare") and roster.member("thief").contested


# Screening, and the limits


def screen(roster, entry, now=0, sender="stranger"):
    screening.screen(roster, entry, id_of(sender), now)


def test_screening_refuses_what_would_be_void_or_contested():
    (roster := founded()).do(e.Appoint, ALICE)
    roster.do(e.Dismiss, ALICE)
    roster.do(e.Invite, id_of("brief"), "ops", 1, 100)
    roster.remove("rover")
    for entry, why in [
        (roster.sign(*WEB, by="alice"), "not signed by an administrator"),
        (roster.sign(e.Dismiss, FOUNDER, by="bob"), "more senior"),
        (roster.sign_join("brief", "carol"), "expired"),
        (roster.sign_join("ops", "carol", "bob"), "in use"),
        (roster.sign_join("ops", "carol", "rover"), "in use"),
        (roster.sign_join("robots", "rover", "again"), "was removed"),
    ]:
        with pytest.raises(Rejected, match=why):
            screen(roster, entry, 100)
    screen(roster, roster.sign_join("brief", "carol"), 99)


def test_only_uncontested_members_and_the_recovery_key_vouch():
    (roster := founded()).join("ops", "thief", "bob")
    everyone = "alice", "paper", "thief", "stranger"
    assert [each for each in everyone if screening.vouches(roster, id_of(each))] == [
        "alice",
        "paper",
    ]


def test_an_invitation_has_room_for_few_joins_and_appeals_that_nobody_accepted():
    (roster := founded()).do(e.Invite, id_of("once"), "ops", 1, None)
    *joins, last = (roster.sign_join("once", f"p{n}") for n in range(3 + screening.SPARE_JOINS))
    for join in joins:
        screen(roster, join, sender="alice")
        roster.add(join)
    for entry in last, appeal(last, last.change.name):
        with pytest.raises(Rejected, match="used up"):
            screen(roster, entry, sender="alice")
    roster.do(e.AcceptJoins, (last.hash[:16],))
    screen(roster, last, sender="alice")


def test_a_removed_id_may_appeal_only_with_a_join_that_would_bring_it_back():
    before = (roster := founded()).sign_join("robots", "alice")
    roster.remove("alice")
    with pytest.raises(Rejected, match="known already"):
        screen(roster, appeal(before, "alice"))
    screen(roster, appeal(roster.sign_join("robots", "alice"), "alice"))


def test_a_member_may_appeal_only_with_a_join_that_the_roster_has():
    join = (roster := founded()).join("ops", "carol")
    screen(roster, appeal(join, "carol"))
    with pytest.raises(Rejected, match="known already"):
        screen(roster, appeal(roster.sign_join("robots", "carol"), "carol"))


def test_past_the_limit_of_void_edits_only_administrators_are_heard(monkeypatch):
    monkeypatch.setattr(screening, "MAX_VOID", 3)
    (roster := founded()).remove("bob")
    screen(roster, void := roster.sign(*WEB, by="bob"), sender="alice")
    screen(padded(roster), roster.sign(*WEB), sender="alice")
    with pytest.raises(Rejected, match="not signed by an administrator"):
        screen(roster, void, sender="alice")


def test_a_full_roster_takes_only_what_takes_access_away(monkeypatch):
    monkeypatch.setattr(screening, "MAX_ENTRIES", len((roster := founded()).entries))
    screen(roster, roster.sign(*REVOKE_SSH), sender="alice")
    for entry in roster.sign(*WEB), roster.sign_join("ops", "carol"):
        with pytest.raises(Rejected, match="limit"):
            screen(roster, entry, sender="alice")


def test_more_edits_at_once_than_an_entry_has_parents_are_joined_by_the_next_ones():
    base, count = founded(), e.MAX_PARENTS + 4
    roster = base.fork().take(base.sign(e.Revoke, "ops", f"g{n}", None) for n in range(count))
    for _ in range(2):
        roster.do(e.Grant, "ops", "g0", None)
    assert len(roster.parents) == 1 and "g0" in {each.target for each in roster.grants()}


def of_unknown_kind(roster, by):
    body = b"\xf0" + pack([id_of(by), roster.parents, "ops", "admins", None])
    signature = key(by).private_key.sign(b"mobistream roster entry 1\0" + FOUNDER.encode() + body)
    return Entry.parse(body + signature).verify(FOUNDER)


def test_an_unknown_kind_needs_an_administrator_does_nothing_and_can_be_followed():
    before = (roster := founded()).fork()
    with pytest.raises(Rejected, match="not signed by an administrator"):
        roster.add(of_unknown_kind(roster, "alice"))
    roster.add(entry := of_unknown_kind(roster, "desk"))
    assert (roster.members, roster.grants()) == (before.members, before.grants())
    assert roster.remove("alice").change.parents == (entry.hash,)
