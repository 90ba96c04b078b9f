"""Mistakes that the roster's rules exist to prevent, as edits to a copy of its code."""

from tests.verify.search.bugs import Bug


def bug(complaint, module, old, new):
    return Bug(None, complaint, (f"../fleet/{module}", old, new))


BUGS = {
    "1: edits are in the order of their arrival": bug(
        "the order of arrival matters",
        "authority",
        "return self._nodes[edit.hash].depth, edit.hash",
        "return list(self._nodes).index(edit.hash), edit.hash",
    ),
    "2: a void appointment starts a term": bug(
        "without an appointment", "authority", "if appointment.hash in self._counted:", "if True:"
    ),
    "3: a junior may oust a senior": bug(
        "a junior has ousted the founder",
        "authority",
        "return history.follows(recovery, edit)",
        "return True",
    ),
    "4: a term keeps the edits made at once with its ousting": bug(
        "a former administrator's edit counts",
        "authority",
        "edit is ousting or self._history.follows(ousting, edit)",
        "not self._history.follows(edit, ousting)",
    ),
    "4: a dismissed administrator may still give": bug(
        "a former administrator's edit counts",
        "authority",
        "isinstance(change, e.Revoke | e.Cancel)",
        "not _ousted_by(edit)",
    ),
    "5: the recovery key has no term": bug(
        "the recovery key can't remove",
        "authority",
        "self._judge_term(recovery_key := recovery.change.id, recovery)",
        "pass",
    ),
    "6: a removal undoes only joins by its invitation": bug(
        "a removed id is a member", "members", "or not self._knew_of(entry, removal)", ""
    ),
    "7: a removal reserves no name": bug(
        "a reserved name is taken",
        "members",
        "self._reserved[name], self.former_names[id] = None, name",
        "self.former_names[id] = name",
    ),
    "8: a join may be older than the cancel": bug(
        "invitation admits", "members", "invitation.is_closed or any(", "any("
    ),
    "8: uses are not counted": bug(
        "an overused invitation admits",
        "members",
        "if len(invitation.used_by) > invitation.terms.uses:",
        "if False:",
    ),
    "8: an expired invitation is left open": bug(
        "an expired invitation is open", "admin", '("cancelled", "expired")', '("cancelled",)'
    ),
    "8: a refused robot makes no appeal": bug(
        "an honest robot is stranded", "requests", "if may_appeal:", "if False:"
    ),
    "9: the first to arrive gets a name": bug(
        "the order of arrival matters",
        "members",
        "accepted[0] if len(accepted) == 1 else None",
        "(accepted or rivals)[0]",
    ),
    "9: a new join is not compared with the others": bug(
        "judged differently afresh",
        "members",
        "if claim.name in self._wanted or claim.name in self._ids:",
        "if False:",
    ),
    "10: a contested member has access": bug(
        "access is not as granted", "roster", "not source.contested and any(", "any("
    ),
    "10: a grant beats a revocation made at once": bug(
        "access is not as granted",
        "roster",
        "history.follows_all(edit, undoing)",
        "not any(history.follows(each, edit) for each in undoing)",
    ),
    "11: only an edit ends a timed grant": bug(
        "access is not as granted", "roster", " and self.now(entry.date) < permission.until", ""
    ),
    "screening: members don't vouch": bug(
        "honest members disagree", "screening", "not vouches(roster, sender, state)", "True"
    ),
}
