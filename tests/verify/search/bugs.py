"""Mistakes that the protocol's rules exist to prevent, as edits to a copy of the core."""

import shutil
from pathlib import Path
from typing import NamedTuple

import mobistream


class Bug(NamedTuple):
    scenario: str  # one whose search finds it
    complaint: str  # and part of what that says
    edits: list  # of (module, old text, new text)

    def plant(self, folder):
        """Copy the package into `folder`, with this bug in it."""
        package = shutil.copytree(Path(mobistream.__file__).parent, folder / "mobistream")
        for module, old, new in self.edits:
            path = package / "protocol" / f"{module}.py"
            source = path.read_text()
            assert source.count(old) == 1, f"{path.name} no longer has {old!r} exactly once"
            path.write_text(source.replace(old, new))


IS_STALE = "not self.links.is_fresh(peer.number)"
DROPS_OWN_DIAL = "if not self.initiator:"
CROSSING = "if self.pend and self.initiator:"
ON_REQUEST = '"""Rule 2: the replier commits first."""'

# With no credit, a full reader can only leave its link unread. Here the session holds the frames.
LEAVE_UNREAD = """
    _backlog: list = field(default_factory=list)

    def _arrived(self, frames, now):
        self._backlog += frames
        while self._backlog and self.links.current:
            frame = self._backlog[0]
            if type(frame) is bytes and self.inbox.received + len(frame) > self.inbox.limit:
                return
            self._on_frame(self._backlog.pop(0), now)

    @classmethod
"""

BUGS = {
    "handshakes are not numbered": Bug(
        "resumes",
        "impossible position",
        [("resume", "return number > self.highest_taken", "return True")],
    ),
    "only resume is numbered": Bug(
        "resumes",
        "impossible position",
        [
            ("session", IS_STALE, f"(link != self.links.dialled and {IS_STALE})"),
            (
                "resume",
                "self.highest_taken, self._backoff = number, 1",
                "self.highest_taken = self.highest_taken if link == self.dialled else number"
                "; self._backoff = 1",
            ),
        ],
    ),
    "the initiator refuses a resume while it dials": Bug(
        "hidden-server",
        "livelock",
        [
            (
                "session",
                "if stranger or",
                "dialling = self.wants_link or self.links.dialled not in (None, link)\n"
                "        if (self.terms.initiator and dialling) or stranger or",
            )
        ],
    ),
    "both ends drop their own dial": Bug(
        "resumes", "livelock", [("resume", DROPS_OWN_DIAL, "if True:")]
    ),
    "both ends keep their own dial": Bug(
        "resumes", "out of turn", [("resume", DROPS_OWN_DIAL, "if False:")]
    ),
    "a crossing request counts as the reply": Bug(
        "both-ways",
        "delivered that its peer lacks",
        [
            (
                "checkpoints",
                CROSSING,
                "if pend := self.pend:\n"
                "            self._commit(Checkpoint(pend.id, pend.sent, self.inbox.received))",
            )
        ],
    ),
    "a request names the furthest position, not the cursor": Bug(
        "both-ways",
        "impossible position",
        [("checkpoints", "acked.id), cursor,", "acked.id), self.outbox.furthest,")],
    ),
    "a replay skips nothing": Bug(
        "both-ways",
        "impossible position",
        [("checkpoints", "self.outbox.skip_to(self.sent_position(peer.received))", "pass")],
    ),
    "the dialler goes on reading its old link": Bug(
        "timers",
        "impossible position",
        [("resume", 'count."""\n        self.drop(self.current)', 'count."""')],
    ),
    "there is no credit, and a full reader stops reading": Bug(
        "stalled-client",
        "deadlock",
        [
            ("buffers", "min(self.written, self.limit,", "min(self.written,"),
            ("buffers", "if self.ended or self.stopped_at is not None:", "if True:"),
            ("session", "import dataclass", "import dataclass, field"),
            ("session", "\n    @classmethod\n", LEAVE_UNREAD),
            ("session", "self._on_frame(frame, now)", "self._arrived([frame], now)"),
            (
                "session",
                "data = self.inbox.read()",
                "self._arrived([], now); data = self.inbox.read()",
            ),
            ("session", "self.handshakes += 1", "self.handshakes += 1; self._backlog.clear()"),
        ],
    ),
    "the noninitiator commits its own request when requests cross": Bug(
        "both-ways",
        "out of turn",
        [
            (
                "checkpoints",
                ON_REQUEST,
                "if self.pend and not self.initiator:\n            self._commit(self.pend)",
            )
        ],
    ),
}
