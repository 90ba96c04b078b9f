"""The bounds of each search. Pairs are (client, server), and the client is the initiator."""

from dataclasses import dataclass, fields
from typing import NamedTuple

from tests.verify.search.moves import PLENTY


@dataclass(frozen=True)
class Scenario:
    writes: tuple = (0, 0)  # bytes, in pieces of every size
    window: int = 1
    max_window: int = 0  # if the window may grow
    batch: int = 1  # the most frames that arrive together
    opening: bool = False  # begin before `start` or `open`, and not after its answer

    def __str__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return " ".join(
            f"{field.name}={value!r}"
            for field, value in values
            if value != field.default or field.name == "faults"
        )


@dataclass(frozen=True)
class Sessions(Scenario):
    may: tuple = ("", "")  # at any time, any of: lazy (writes), flush, drain, close
    faults: int = 1
    kinds: str = "cut"  # of fault. Any of: cut, mute, probe, timer (early), patience
    undiallable: str = ""  # or "client", or "server" once it has answered
    wrap: int = 3
    early: int = PLENTY  # the limit on data behind `start` and `resume`
    congested: bool = False  # the link has room only now and then, for one byte

    @property
    def times_links(self):
        return "mute" in self.kinds or "timer" in self.kinds


class Plan(NamedTuple):
    """What the applications do with one stream."""

    opener: int
    writes: tuple
    reads: tuple
    may: tuple


AT_ONCE = ("at once", "at once")


@dataclass(frozen=True)
class Streams(Scenario):
    """The client opens stream A, which `writes`, `reads` and `may` are about."""

    reads: tuple = AT_ONCE  # or "slowly", which is at any time, or "never"
    # Any of: stop, close, abort at any time; write_eof after the last byte; confirm, as a bridge.
    may: tuple = ("", "")
    b_opener: str = ""  # "client" or "server", if there is a stream B
    b_writes: tuple = (0, 0)
    b_may: tuple = ("", "")
    faults: int = 0
    kinds: str = ""  # of fault. Any of: no_service (it is opened again), busy, end (of the session)
    sends: str = "slowly"  # or "at once"
    room: int = PLENTY  # for data, each time that it sends
    acknowledges: bool = False  # at any time, as for a checkpoint
    first_credit: int = 1
    max_unanswered: int = 2
    paced: bool = False  # each open that comes to nothing pauses the next

    @property
    def plans(self):
        b = Plan(int(self.b_opener == "server"), self.b_writes, AT_ONCE, self.b_may)
        return [Plan(0, self.writes, self.reads, self.may), *[b] * bool(self.b_opener)]


@dataclass(frozen=True)
class Connections(Scenario):
    """The client opens each stream. Each end writes its `writes` on it, and then end of file."""

    streams: int = 1
    may: str = ""  # at any time, any of: idle (its timer), tell (news), check (access), abort
    faults: int = 1
    kinds: str = "cut"  # of fault. Any of: cut, no_service, busy, revoke (stream A), patience
    eof: bool = True


EOF = ("write_eof", "write_eof")
CLOSE = ("write_eof close", "write_eof close")
ANY_ENDING = ("write_eof stop close abort", "write_eof stop close abort")
SLOWLY = ("slowly", "slowly")

SESSIONS = {
    "both-ways": Sessions(writes=(2, 2), wrap=3, window=2),
    "wrapping": Sessions(writes=(4, 0), window=2, faults=2),
    "growing": Sessions(writes=(0, 5), wrap=4, max_window=3),
    "flushing": Sessions(writes=(3, 0), may=("flush lazy", ""), wrap=9, window=8),
    "early-limit": Sessions(writes=(3, 0), wrap=4, window=3, early=2, faults=2),
    "crossing": Sessions(writes=(1, 1), faults=2),
    "crossing-congested": Sessions(writes=(1, 1), congested=True),
    "resumes": Sessions(writes=(1, 0), faults=4),
    "resumes-back": Sessions(writes=(0, 1), kinds="cut probe", faults=3),
    "timers": Sessions(writes=(1, 0), kinds="mute probe timer", faults=2),
    "starting": Sessions(writes=(2, 1), window=2, opening=True),
    "starting-closed": Sessions(writes=(1, 0), may=("drain close", "close"), opening=True),
    "patience": Sessions(
        writes=(1, 0), may=("drain", ""), kinds="cut patience", faults=2, opening=True
    ),
    "draining": Sessions(writes=(2, 1), may=("drain", "drain")),
    "closing": Sessions(writes=(1, 0), may=("drain close", "close"), faults=2),
    "batches": Sessions(writes=(2, 1), window=2, may=("drain", ""), batch=4),
    "congested": Sessions(writes=(2, 0), window=2, may=("drain", ""), congested=True),
    "hidden-client": Sessions(
        writes=(1, 1), may=("drain", ""), kinds="cut mute", undiallable="client"
    ),
    "hidden-server": Sessions(
        writes=(1, 1), may=("drain", ""), kinds="cut mute", undiallable="server"
    ),
}

STREAMS = {
    "credit": Streams(writes=(3, 2), reads=SLOWLY, may=EOF, window=2, room=1),
    "early-data": Streams(
        writes=(3, 1),
        may=("write_eof close abort", "write_eof"),
        window=2,
        first_credit=2,
        opening=True,
    ),
    "reopening": Streams(
        writes=(3, 0),
        may=("write_eof close abort", "write_eof"),
        first_credit=2,
        opening=True,
        kinds="no_service busy",
        faults=2,
    ),
    "cancelling": Streams(
        writes=(2, 1),
        may=("write_eof abort", "stop abort"),
        window=2,
        first_credit=2,
        opening=True,
        kinds="cancel",
        faults=1,
        sends="at once",
    ),
    "both-open": Streams(
        writes=(1, 0),
        may=("write_eof", ""),
        b_opener="server",
        b_writes=(0, 1),
        b_may=("", "abort"),
        opening=True,
        kinds="no_service",
        faults=1,
    ),
    "waiting": Streams(
        writes=(1, 0),
        may=("abort", ""),
        b_opener="client",
        b_writes=(1, 0),
        b_may=("abort", ""),
        opening=True,
        max_unanswered=1,
        paced=True,
        kinds="no_service",
        faults=1,
    ),
    "releasing": Streams(writes=(5, 0), reads=SLOWLY, may=("write_eof", "stop"), max_window=4),
    "endings": Streams(
        writes=(1, 1), reads=("at once", "slowly"), may=ANY_ENDING, acknowledges=True
    ),
    "bridges": Streams(
        writes=(2, 1),
        may=("write_eof confirm close", "write_eof confirm stop abort"),
        window=2,
        acknowledges=True,
    ),
    "flushes": Streams(
        writes=(3, 0),
        reads=SLOWLY,
        b_opener="server",
        b_writes=(2, 0),
        window=8,
        first_credit=8,
        acknowledges=True,
    ),
    "stalled": Streams(
        writes=(2, 1),
        reads=("at once", "never"),
        may=EOF,
        b_opener="client",
        b_writes=(2, 0),
        room=1,
        acknowledges=True,
    ),
    "turns": Streams(
        writes=(3, 0),
        may=("write_eof", ""),
        b_opener="client",
        b_writes=(3, 0),
        b_may=("", "stop"),
        window=3,
        room=2,
    ),
    "session-ends": Streams(
        writes=(2, 1),
        reads=("at once", "slowly"),
        may=CLOSE,
        max_window=2,
        opening=True,
        kinds="end",
        faults=1,
    ),
    "stream-batches": Streams(
        writes=(2, 1), may=ANY_ENDING, window=2, opening=True, batch=4, sends="at once"
    ),
}

CONNECTIONS = {
    "whole": Connections(writes=(1, 1), faults=2),
    "idling": Connections(streams=2, may="idle"),
    "retrying": Connections(
        writes=(1, 0), may="tell idle", kinds="cut no_service busy patience", faults=2
    ),
    "revoking": Connections(writes=(0, 2), may="check", kinds="cut revoke", faults=2),
    "revoking-one": Connections(writes=(0, 1), streams=2, kinds="cut revoke", faults=2, eof=False),
    "revoking-dialler": Connections(writes=(0, 2), may="redial", kinds="cut revoke", faults=2),
    "asking": Connections(writes=(1, 0), kinds="cut asking", faults=2),
    "leaving": Connections(writes=(2, 0), may="shut_down", faults=2),
    "aborting": Connections(writes=(2, 0), may="abort", faults=2),
}

SCENARIOS = SESSIONS | STREAMS | CONNECTIONS
