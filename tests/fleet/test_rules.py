"""What entries add up to, in any order in which they may come."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobistream.fleet import entries as e
from mobistream.fleet import roster as rules
from mobistream.fleet.entries import Entry, Rejected
from mobistream.protocol.codec import pack
from tests.fleet.support import FOUNDER, Branch, founded, id_of, key
from tests.fuzz.test_parsers import repeatable


def in_each_order(base, *branches):
    return [base.fork().take(itertools.chain(*each)) for each in itertools.permutations(branches)]


def padded(roster, by="bob"):
    """A fork with a longer history."""
    fork = roster.fork()
    for number in range(3):
        fork.do(e.Grant, "a", "b", f"s{number}", by=by)
    return fork


@pytest.mark.parametrize("service", ["ssh", None])
def test_a_revocation_beats_a_grant_that_did_not_know_of_it_however_long_its_branch(service):
    ours, theirs = (base := founded()).fork(), padded(base)
    ours.do(e.Revoke, "ops", "robots", service)
    theirs.do(e.Grant, "ops", "robots", "SSH", by="bob")
    for merged in in_each_order(base, ours.entries, theirs.entries):
        assert not merged.lets("alice")
        merged.do(e.Grant, "ops", "robots", "ssh")
        assert merged.lets("alice")


def test_a_dismissal_beats_an_appointment_that_did_not_know_of_it():
    ours, theirs = (base := founded()).fork(), padded(base)
    ours.remove("alice")
    theirs.do(e.Appoint, id_of("alice"), by="bob")
    for merged in in_each_order(base, ours.entries, theirs.entries):
        assert id_of("alice") not in merged.admins


def test_an_appointment_that_comes_before_its_members_join_strands_nobody():
    roster = founded()
    roster.remove("alice", by="bob")
    roster.do(e.Grant, "ops", "robots", "web")
    joins_last = sorted(roster.entries, key=lambda entry: isinstance(entry.change, e.Join))
    device = Branch(joins_last)
    assert device.members == roster.members and device.grants() == roster.grants()


def test_entries_that_follow_those_of_a_void_appointment_are_still_taken():
    ours, theirs = (base := founded()).fork(), base.fork()
    ours.do(e.Dismiss, id_of("bob"))
    theirs.do(e.Appoint, id_of("alice"), by="bob")
    theirs.do(e.Grant, "ops", "admins", None, by="alice")
    theirs.remove("rover")
    merged = ours.take(theirs.entries)
    assert merged.was_removed(id_of("rover"))
    assert merged.admins == {FOUNDER} and not merged.lets("alice", "desk")


def test_a_former_administrators_entries_do_nothing_are_not_followed_and_are_limited(monkeypatch):
    monkeypatch.setattr(rules, "MAX_VOID", 3)
    thief = (roster := founded()).fork()
    dismissal = roster.do(e.Dismiss, id_of("bob"))
    for change in (e.Grant, "ops", "admins", None), (e.Remove, FOUNDER), (e.Appoint, id_of("x")):
        roster.add(thief.sign(*change, by="bob"))
    assert roster.admins == {FOUNDER} and not roster.lets("bob", "desk")
    assert roster.parents == (dismissal.hash,)
    with pytest.raises(Rejected, match="not signed by an administrator"):
        roster.add(thief.sign(e.Cancel, id_of("ops"), by="bob"))
    roster.remove("bob")
    assert not roster.lets("bob")


def test_only_the_first_creation_counts_and_all_else_must_follow_one():
    roster = founded()
    roster.do(e.Remove, FOUNDER, by="bob")
    roster.add(Branch().sign(e.Create, "rover", "ops"))
    roster.do(e.Create, "boss", "ops", by="bob")
    assert FOUNDER not in roster.members and roster.id_of("boss") is None
    with pytest.raises(Rejected, match="creation"):
        Branch().do(e.Grant, "ops", "robots", None)


def test_a_join_that_was_turned_down_cannot_be_played_after_a_removal_frees_the_name():
    ours, theirs = (base := founded()).fork(), padded(base)
    turned_down = theirs.sign_join("robots", "other", "rover")
    ours.remove("rover")
    for merged in in_each_order(base, ours.entries, theirs.entries):
        with pytest.raises(Rejected, match="older than a removal"):
            merged.add(turned_down)


def test_a_spare_keeps_its_name_if_two_removed_the_robot_at_once():
    ours, theirs = (base := founded()).fork(), base.fork()
    ours.remove("rover")
    ours.join("robots", "spare", "rover")
    theirs.remove("rover", by="bob")
    for merged in in_each_order(base, ours.entries, theirs.entries):
        assert merged.id_of("rover") == id_of("spare")


def test_a_removed_member_cannot_use_its_token_again_where_its_join_was_withheld():
    roster = founded()
    roster.do(e.Invite, id_of("once"), "ops", 1, None)
    device = roster.fork()
    roster.join("once", "carol")
    device.add(roster.remove("carol"))
    for who, why in ("carol", "was removed"), ("new key", "used up"):
        with pytest.raises(Rejected, match=why):
            device.join("once", who, "carol")


def test_more_edits_at_once_than_an_entry_has_parents_are_joined_by_the_next_ones():
    base, count = founded(), e.MAX_PARENTS + 4
    roster = base.fork().take(base.sign(e.Revoke, "ops", f"g{n}", None) for n in range(count))
    for _ in range(2):
        roster.do(e.Grant, "ops", "g0", None)
    assert len(roster.parents) == 1 and ("ops", "g0", None) in roster.grants()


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


# Any history of two administrators, each of whom hears of the other only now and then

PEOPLE, SERVICES = ["p0", "p1", "p2"], ["ssh", "web", None]
BASE = founded()
steps = st.tuples(
    st.sampled_from(["desk", "bob"]),
    st.tuples(st.sampled_from([e.Grant, e.Revoke]), st.sampled_from(SERVICES))
    | st.tuples(st.sampled_from([e.Join, e.Remove, e.Appoint, e.Dismiss]), st.sampled_from(PEOPLE))
    | st.just(("hear", None)),
)
histories = st.lists(steps, min_size=4, max_size=20)


def played(history):
    """Each administrator's roster, and for each entry what its signer had heard."""
    views, known = {"desk": BASE.fork(), "bob": BASE.fork()}, {}
    for by, (kind, what) in history:
        view = views[by]
        if kind == "hear":
            view.take(entry for other in views.values() for entry in list(other.entries))
            continue
        if kind is e.Join:
            entry = view.sign_join("ops", what)
        elif kind in (e.Grant, e.Revoke):
            entry = view.sign(kind, "ops", "robots", what, by=by)
        elif id_of(what) not in view.members:
            continue
        else:
            entry = view.sign(kind, id_of(what), *[id_of("ops")] * (kind is e.Remove), by=by)
        known[entry] = set(view.entries)
        view.take([entry])
    return views.values(), known


def state(roster):
    return roster.members, roster.admins, set(roster.grants())


@repeatable
@given(histories)
def test_honest_orders_converge(history):
    (one, other), _ = played(history)
    assert state(one.fork().take(other.entries)) == state(other.fork().take(one.entries))


@repeatable
@given(histories, st.randoms(use_true_random=True))
def test_no_order_gives_back_what_a_device_knows_was_taken_away(history, random):
    (one, other), known = played(history)
    everything, device = [*one.entries, *other.entries], Branch()
    for entry in random.choices(everything, k=20 * len(everything)):
        device.take([entry])
        held = [each for each in device.entries if isinstance(each.change, e.Grant | e.Revoke)]
        grants = [each for each in held if isinstance(each.change, e.Grant)]
        for *_, service in device.grants():
            undoing = {each for each in held if each.change.service in (service, None)} - {*grants}
            made = [each for each in grants if each.change.service == service]
            assert any(undoing <= known.get(each, set()) for each in made)
        assert not device.removed.keys() & {*device.members, *device.admins}
    device.take(everything)
    assert state(device) == state(one.take(other.entries))
