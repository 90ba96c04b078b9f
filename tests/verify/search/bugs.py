"""Mistakes that the protocol's rules exist to prevent, as edits to a copy of its code."""

import shutil
from pathlib import Path

import mobistream

PACKAGE = Path(mobistream.__file__).parent


class Bug:
    def __init__(self, scenario, complaint, *edits):
        self.scenario = scenario  # one whose search finds it
        self.complaint = complaint  # and part of what that says
        self._edits = edits  # each is (module, old text, new text)

    def sources(self):
        """The modules that it changes, by their paths inside the package."""
        sources = {}
        for module, old, new in self._edits:
            path = Path("protocol", f"{module}.py")
            source = sources.get(path) or (PACKAGE / path).read_text()
            assert source.count(old) == 1, f"{path} no longer has {old!r} exactly once"
            sources[path] = source.replace(old, new)
        return sources

    def plant(self, folder):
        """Copy the package into `folder`, with this bug in it."""
        package = shutil.copytree(PACKAGE, folder / "mobistream")
        for path, source in self.sources().items():
            (package / path).write_text(source)


IS_STALE = "not self.links.is_fresh(peer.number)"
DROPS_OWN_DIAL = "if not self.initiator:"

CHECKPOINTS_AND_RESUME = {
    "handshakes are not numbered": Bug(
        "resumes",
        "impossible position",
        ("handshake", "return number > self.highest_taken", "return True"),
    ),
    "only resume is numbered": Bug(
        "resumes",
        "impossible position",
        ("session", IS_STALE, f"(link != self.links.dialled and {IS_STALE})"),
        (
            "handshake",
            "self.highest_taken, self._backoff = number, 1",
            "self.highest_taken = self.highest_taken if link == self.dialled else number"
            "; self._backoff = 1",
        ),
    ),
    "the initiator refuses a resume while it dials": Bug(
        "hidden-server",
        "livelock",
        (
            "session",
            f"if {IS_STALE}",
            "dialling = self.wants_link or self.links.dialled not in (None, link)\n"
            f"        if (self._parameters.initiator and dialling) or {IS_STALE}",
        ),
    ),
    "both ends drop their own dial": Bug(
        "resumes", "livelock", ("handshake", DROPS_OWN_DIAL, "if True:")
    ),
    "both ends keep their own dial": Bug(
        "resumes", "impossible position", ("handshake", DROPS_OWN_DIAL, "if False:")
    ),
    "a crossing request counts as the reply": Bug(
        "both-ways",
        "freed a byte that its peer lacks",
        (
            "checkpoints",
            "if self.pend and self.initiator:",
            "if pend := self.pend:\n"
            "            self._commit(Checkpoint(pend.id, pend.sent, self.received))",
        ),
    ),
    "the noninitiator commits its own request when requests cross": Bug(
        "both-ways",
        "out of turn",
        (
            "checkpoints",
            '"""Rule 2: the replier commits first."""',
            "if self.pend and not self.initiator:\n            self._commit(self.pend)",
        ),
    ),
    "a request names the furthest position, not the cursor": Bug(
        "congested",
        "impossible position",
        ("checkpoints", "self.buffer.cursor, received)", "self.buffer.furthest, received)"),
    ),
    "a rollback skips nothing": Bug(
        "both-ways",
        "impossible position",
        ("checkpoints", "self.buffer.advance(max(self.reported, self.acked.sent))", "pass"),
    ),
    "the dialler goes on reading its old link": Bug(
        "timers",
        "data before seek",
        ("handshake", 'checkpoint."""\n        self.drop(self.current)', 'checkpoint."""'),
    ),
}

EARLY_DATA_AND_CLOSE = {
    "repeated bytes are passed on": Bug(
        "both-ways", "was written", ("checkpoints", "return data[repeated:]", "return data")
    ),
    "early data starts where the old link stopped": Bug(
        "both-ways", "impossible position", ("session", "self._checkpoints.roll_back()", "pass")
    ),
    "early data ignores the window": Bug(
        "wrapping",
        "beyond its window",
        ("session", "min(limit, self._early_limit)", "self._early_limit"),
    ),
    "no seek follows an answer that skips": Bug(
        "early-limit",
        "impossible position",
        ("session", "self.buffer.cursor != sent_early", "sent_early is None"),
    ),
    "a request names all that was received, not the link's position": Bug(
        "crossing-congested",
        "impossible position",
        ("checkpoints", "max(self.incoming or 0, self.acked.received)", "self.received"),
    ),
    "the initiator forgets its early data once another link has carried it": Bug(
        "crossing-congested",
        "impossible position",
        (
            "session",
            "self._sent_early if link == self.links.dialled",
            "self._sent_early if link == self.links.sending",
        ),
    ),
    "close overtakes the data that is draining": Bug(
        "draining",
        "close before the last byte",
        ("session", "if drained and not", "if not"),
    ),
    "close is not said again on the next link": Bug(
        "closing", "deadlock", ("session", "        self._said_close = False\n", "")
    ),
}

# With no credit, a full reader can only leave the pipe unread. Here the multiplexer holds it.
LEAVE_UNREAD = """number, frame = self.backlog[0]
            if type(frame) is bytes and number in self._streams and self._streams[number].unread:
                break
            self.backlog.popleft()"""

MULTIPLEXER = {
    "there is no credit, and a full reader stops reading": Bug(
        "stalled",
        "deadlock",
        ("stream", "self.sent, self.credit, room)", "self.sent, room)"),
        ("stream", "self.credit > 0 if self._unsent", "True if self._unsent"),
        ("stream", "if self.received > self.granted:", "if False:"),
        ("mux", "number, frame = self.backlog.popleft()", LEAVE_UNREAD),
    ),
    "accept grants the first credit a second time": Bug(
        "early-data",
        "beyond the credit",
        ("mux", "number, True, FIRST_CREDIT", "number, True, 0"),
    ),
    "new credit wakes no writer": Bug(
        "credit",
        "deadlock",
        (
            "mux",
            "self.changed(stream)\n\n    def _note_surplus",
            "isinstance(frame, m.WindowUpdate) or self.changed(stream)\n\n    def _note_surplus",
        ),
    ),
    "a sender keeps the credit that it releases": Bug(
        "releasing", "protocol error", ("stream", "self.credit -= surplus", "pass")
    ),
    "released credit is granted again": Bug(
        "releasing",
        "livelock",
        (
            "stream",
            "self.window.shrink(min(self.granted - self.consumed, self.window.size))",
            "pass",
        ),
    ),
    "a half-closed stream keeps its window": Bug(
        "releasing",
        "never repays",
        (
            "stream",
            "self.window.shrink(min(self.received - self.consumed, self.window.size))",
            "pass",
        ),
    ),
    "a refused stream forgets its early data": Bug(
        "reopening",
        "was written",
        ("stream", "self._unsent.extendleft(reversed(self._early))", "pass"),
    ),
    "a refused stream does not say end of file again": Bug(
        "reopening",
        "never gets end of file",
        ("stream", "self.said_eof = self.said_stop = False", "self.said_stop = False"),
    ),
    "an open that is aborted stops counting as unanswered": Bug(
        "waiting",
        "opens without an answer",
        (
            "mux",
            "len(self._unanswered) < MAX_UNANSWERED",
            "len(self._unanswered & self._streams.keys()) < MAX_UNANSWERED",
        ),
    ),
    "an open that is aborted before its answer sends no reset": Bug(
        "early-data",
        "not cancelled",
        (
            "mux",
            "if loss and not loss.by_peer:",
            "if loss and not loss.by_peer and stream.accepted:",
        ),
    ),
    "end of file overtakes data that waits for credit": Bug(
        "credit",
        "end of file before the last byte",
        (
            "mux",
            "if stream.ending and stream.sent == stream.written and stream.has_output:",
            "if stream.ending:",
        ),
    ),
    "a stream has finished once it has heard stop": Bug(
        "endings",
        "finished without end of file",
        ("stream", "(self.said_stop and self.heard_stop)", "self.heard_stop"),
    ),
    "bytes that come after a stop are acknowledged": Bug(
        "endings",
        "WindowUpdate out of turn",
        ("mux", "elif not stream.said_stop:", "else:"),
    ),
    "only bytes that were read are acknowledged": Bug(
        "stalled",
        "never ends its flush",
        ("mux", "m.WindowUpdate(stream.received,", "m.WindowUpdate(stream.consumed,"),
    ),
    "a bridge answers end of file at once": Bug(
        "bridges",
        "confirmed for its application",
        ("stream", "is_awaited = self.confirms and", "is_awaited = False and"),
    ),
    "a cancelled stream still gets its end of file": Bug(
        "cancelling",
        "takes more after it was cancelled",
        ("mux", "m.Open | bytes | m.Eof)", "m.Open | bytes)"),
    ),
    "a cancelled open gets no answer": Bug(
        "cancelling",
        "awaits an answer",
        ("mux", "self.refuse(number, Loss(Reason.ABORTED, by_peer=False), now)", "pass"),
    ),
    "only an unanswered stream is cancelled": Bug(
        "cancelling",
        "not cancelled",
        ("mux", "if stream.is_under_way:", "if not stream.accepted:"),
    ),
    "a frame for a forgotten stream is an error": Bug(
        "endings",
        "never opened",
        ("mux", "if not 0 < number <= highest:", "if isinstance(frame, bytes):"),
    ),
}

CONNECTION = {
    "a stream that has sent data is opened again": Bug(
        "retrying",
        "would reach a second application",
        ("connection", "not (stream.sent or stream.said_eof or is_hopeless)", "not is_hopeless"),
    ),
    "a stream that crosses an idle close is lost": Bug(
        "idling", "is lost", ("connection", "if loss.reason is Reason.IDLE:", "if False:")
    ),
    "any refusal is tried again": Bug(
        "retrying",
        "without cause",
        ("connection", "may_pass = is_behind_news and", "may_pass ="),
    ),
    "an idle session closes before the peer knows how its streams ended": Bug(
        "idling",
        "is lost",
        ("connection", "self.session.is_settled and not self.mux.has_output", "True"),
    ),
    "a resume is answered before access is checked": Bug(
        "revoking",
        "replays a stream",
        (
            "connection",
            "self.revoke(revoked, now)\n        self.session.accepted",
            "self.session.accepted",
        ),
    ),
    "a resume is sent before access is checked": Bug(
        "revoking-dialler",
        "replays a stream",
        ("connection", "self.revoke(revoked, now)\n        greeting =", "greeting ="),
    ),
    "a refusal is read before the question ahead of it is answered": Bug(
        "asking", "is lost", ("connection", "self.awaited = event", "pass")
    ),
    "a peer that has lost all access is sent a replay": Bug(
        "revoking",
        "replays a stream",
        ("connection", "if may_replay and len(revoked) == len(self.streams):", "if False:"),
    ),
    "one revoked stream ends its whole session": Bug(
        "revoking-one",
        "is lost",
        ("connection", "if may_replay and len(revoked) == len(self.streams):", "if may_replay:"),
    ),
    "a cancel never reaches the session": Bug(
        "aborting",
        "after it was given up",
        ("connection", "self.session.cancel(self.mux.cancels, now)", "pass"),
    ),
    "a checkpoint brings no acknowledgements": Bug(
        "revoking-one", "never ends its flush", ("connection", "mux.acknowledge()", "pass")
    ),
}

BUGS = CHECKPOINTS_AND_RESUME | EARLY_DATA_AND_CLOSE | MULTIPLEXER | CONNECTION
