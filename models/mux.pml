/* The multiplexer (mux.py, stream.py and peers/opener.py; rules 11 to 15), over a reliable queue in
 * each direction, which is what session.pml shows a session to be.
 *
 * Each application has some bytes to send, and then ends its output. It may write, end, close or
 * abort before its open is answered. A data frame is one byte, whose value is its place in the
 * stream. Only the property `once_and_in_order` looks at that.
 */

#ifndef STREAMS
#define STREAMS 1 /* 1 or 2. The initiator opens the first. The second is kept simple */
#endif
#ifndef SECOND_OPENER
#define SECOND_OPENER INITIATOR
#endif
#ifndef FORTH
#define FORTH 1 /* bytes from the first stream's opener */
#endif
#ifndef BACK
#define BACK 0 /* bytes to it */
#endif
#ifndef SECOND
#define SECOND 0 /* bytes from the second stream's opener. None come back */
#endif
#ifndef GROWTH
#define GROWTH 0 /* bytes by which a window may grow */
#endif
#ifndef FAULTS
#define FAULTS 0 /* refusals, early closes, aborts and losses of the session, in all */
#endif
#ifndef IDLE
#define IDLE false /* an end with no streams may close the session */
#endif
#ifndef FLUSH
#define FLUSH false /* applications flush before they end their output */
#endif
#ifndef BRIDGE
#define BRIDGE false /* the accepting applications answer `eof` themselves */
#endif
#ifndef STALLED
#define STALLED false /* the application that accepts the first stream never reads */
#endif
#ifndef MAX_UNANSWERED
#define MAX_UNANSWERED 2
#endif

#define FIRST_CREDIT 1
#define FIRST_WINDOW 1
#define QUEUE        12 /* frames. No end ever waits for room: needing more fails the search */

#include "parts/ends.pml"

mtype = { Data, Open, Accept, Refuse, WindowUpdate, Release, Eof, Stop, Reset };
mtype:Reason = { NO_SERVICE, BUSY, ABORTED, WAS_IDLE, PATIENCE };
mtype:Stage = { UNOPENED, OPENING, ACCEPTED, FINISHED, LOST, ELSEWHERE };

typedef Stream {
    mtype:Stage stage = UNOPENED;
    byte number;
    /* Sending */
    byte written;
    byte sent;
    byte delivered;
    byte credit;
    bool said_eof;
    bool heard_stop;
    /* Receiving */
    byte received;
    byte consumed;
    byte granted;
    byte window = FIRST_WINDOW;
    bool heard_eof;
    bool owes_update;
    bool unacknowledged;
    byte stopped_at = NONE;
    bool said_stop;
    /* For the properties only */
    byte taken; /* bytes that were put where the application reads */
    bool closed_early
}

typedef Mux {
    byte opens;         /* that we have sent */
    byte their_highest;
    byte unanswered;    /* a bit for each number */
    byte unsettled;     /* our frames that the peer has yet to read, other than acknowledgements */
    bool uncovered;     /* we have read data that no checkpoint covers */
    mtype:Reason ended  /* why the session has, if it has */
}

Stream streams[2 * STREAMS];
Mux muxes[2];
chan queue[2] = [QUEUE] of { mtype, byte, byte, byte }; /* to that end: a number and two fields */
byte faults;                                            /* still to come */

/* Each process acts on the stream `s`. */
#define it     streams[2 * s + me]
#define theirs streams[2 * s + peer] /* for the properties only */
#define mux    muxes[me]
#define first  streams[me]
#define last   streams[2 * STREAMS - 2 + me]

#define opener_of(s)      (s == 0 -> INITIATOR : SECOND_OPENER)
#define is_opener         (me == opener_of(s))
#define confirms          (BRIDGE && !is_opener)
#define stalled           (STALLED && s == 0 && !is_opener)
#define is_known(stream)  (stream.stage == OPENING || stream.stage == ACCEPTED)
#define live              (is_known(it) && !mux.ended)
#define may_fail          (faults > 0 && s == 0)
#define next_number       (2 * mux.opens + 1 + me)
#define is_ours(number)   (number % 2 != me)

hidden byte no_byte_reaches_two;      /* applications, however often its stream is opened */
hidden byte buffer_never_overflows;   /* no more waits to be read than the window */
hidden byte delivered_is_true;        /* `flush()` and `StreamLost.acked` rest on this */
hidden byte clean_end_has_every_byte; /* unless its reader closed first */
hidden byte idle_loses_nothing;       /* it ends no stream that was accepted, and fails no open */

inline fault() {
    faults--;
    printf("FAULT at end %d\n", me)
}

/* Rule 13: an acknowledgement starts no checkpoint, so the session may close without it. */
#define is_lazy(frame) (frame == WindowUpdate)

inline send(frame, its_number, a, b) {
    printf("end %d sends %e(%d, %d) for stream %d\n", me, frame, a, b, its_number);
    if
    :: !muxes[peer].ended ->
        queue[peer]!frame, its_number, a, b;
        mux.unsettled = mux.unsettled + !is_lazy(frame)
    :: else
    fi
}

/* Ending (rule 14) */

/* Not part of the protocol: what no longer matters is cleared, so that more states merge. */
inline clear_uncovered() {
    mux.uncovered = mux.uncovered && (first.unacknowledged || last.unacknowledged)
}

inline clear_input() {
    it.consumed = 0; it.owes_update = false; it.unacknowledged = false;
    clear_uncovered()
}

inline forget(last_stage) {
    it.stage = last_stage;
    it.sent = 0; it.delivered = 0; it.credit = 0; it.said_eof = false; it.heard_stop = false;
    it.received = 0; it.granted = 0; it.window = FIRST_WINDOW;
    it.heard_eof = false; it.said_stop = false;
    clear_input()
}

inline stop_at(count) {
    it.stopped_at = (it.stopped_at == NONE -> count : it.stopped_at)
}

#define new_credit max(it.consumed + it.window - it.granted, 0)

/* Say whatever the stream now has to say. */
inline review() {
    if
    :: it.stopped_at != NONE && !it.said_stop ->
        it.said_stop = true;
        send(Stop, it.number, it.stopped_at, 0);
        clear_input()
    :: else
    fi;
    it.owes_update = it.owes_update || new_credit > 0 && !it.said_stop && !it.heard_eof;
    if
    :: it.said_stop && it.heard_stop ->
        require(clean_end_has_every_byte, (it.taken == theirs.written || it.closed_early) &&
                                          (it.delivered == it.written || theirs.closed_early));
        forget(FINISHED)
    :: else
    fi
}

/* A bridge counts only what it has passed on. */
inline close() {
    fault();
    it.closed_early = true;
    it.stopped_at = (confirms -> it.consumed : it.received);
    review()
}

inline abort() {
    fault();
    send(Reset, it.number, it.received, 0);
    forget(LOST)
}

/* Opening (rule 11) */

#define waits_for(n)     (mux.unanswered >> n & 1)
#define unanswered_count (waits_for(1) + waits_for(2) + waits_for(3) + waits_for(4) + \
                          waits_for(5) + waits_for(6) + waits_for(7))
#define may_open         (is_opener && it.stage == UNOPENED && unanswered_count < MAX_UNANSWERED)

inline open() {
    it.stage = OPENING;
    it.number = next_number;
    mux.opens++;
    assert(it.number < 8);
    mux.unanswered = mux.unanswered | 1 << it.number;
    it.credit = FIRST_CREDIT;
    it.granted = it.window;
    send(Open, it.number, s, it.granted);
    review()
}

/* The stream starts again from its first byte, with a new number or on another session. */
inline reopen(where) {
    printf("end %d takes stream %d back\n", me, it.number);
    require(no_byte_reaches_two, theirs.taken == 0);
    it.number = 0;
    forget(where)
}

inline accept() {
    it.stage = ACCEPTED;
    it.number = field[0];
    it.credit = field[2];
    it.granted = max(it.window, FIRST_CREDIT);
    send(Accept, it.number, it.granted - FIRST_CREDIT, 0)
}

/* `answer` is a reason to refuse, or 0. */
inline on_open(answer) {
    require(no_protocol_error, !is_ours(field[0]) && field[0] > mux.their_highest);
    mux.their_highest = field[0];
    s = field[1];
    if
    :: answer -> fault(); send(Refuse, field[0], answer, 0)
    :: else -> accept()
    fi
}

/* The session's end */

#define has_streams (is_known(first) || is_known(last))
#define is_settled  (mux.unsettled == 0)

inline end_session(reason) {
    mux.ended = reason;
    printf("end %d ends the session: ", me); printm(mux.ended); printf("\n");
    mux.opens = 0; mux.their_highest = 0; mux.unanswered = 0; mux.uncovered = false;
    muxes[peer].unsettled = 0;
    do
    :: len(queue[me]) > 0 -> queue[me]?_, _, _, _
    :: else -> break
    od;
    skip
}

#define may_reopen (it.stage == OPENING && (mux.ended == WAS_IDLE || it.sent == 0))

inline on_session_end() {
    if
    :: may_reopen -> reopen(ELSEWHERE)
    :: else -> require(idle_loses_nothing, mux.ended != WAS_IDLE); forget(LOST)
    fi
}

/* Credit and acknowledging (rules 12 and 13) */

#define has_data   (it.sent < it.written && it.credit > 0 && !it.heard_stop)
#define has_unread (it.consumed < it.received && !it.said_stop && !stalled)

/* The application that accepts the second stream ends its output only after its input. */
#define has_eof (it.sent == it.written && (!FLUSH || it.delivered == it.written) && \
                 (s == 0 || is_opener || it.heard_eof) && !it.said_eof && !it.heard_stop)

inline send_data() {
    send(Data, it.number, it.sent, 0);
    it.sent++;
    it.credit--
}

inline read(new_window) {
    it.consumed++;
    it.window = new_window;
    review()
}

hidden byte amount;

inline send_update() {
    amount = (it.heard_eof -> 0 : new_credit);
    it.granted = it.granted + amount;
    send(WindowUpdate, it.number, it.received, amount);
    it.owes_update = false;
    it.unacknowledged = false;
    clear_uncovered()
}

/* The code does this only for an idle stream. Here it may happen at any moment. */
#define surplus (it.credit - FIRST_WINDOW)

inline release() {
    send(Release, it.number, surplus, 0);
    it.credit = it.credit - surplus
}

inline acknowledge() {
    for (s : 0 .. STREAMS - 1) {
        it.owes_update = it.owes_update || it.unacknowledged
    }
}

/* The session covers the peer's data with a `reply`, or with a `request` of its own. */
inline reply() { acknowledge(); mux.uncovered = false; s = 0 }
inline request() { acknowledge(); mux.uncovered = false; s = 0 }

/* Receiving */

#define is_addressed(stream) (is_known(stream) && stream.number == field[0])

inline on_data() {
    require(no_protocol_error, it.stage == ACCEPTED && !it.heard_eof && it.received < it.granted);
    it.received++;
    if
    :: it.stopped_at == NONE ->
        require(no_byte_reaches_two, theirs.number == it.number);
        require(once_and_in_order, field[1] == it.taken);
        require(buffer_never_overflows, it.received - it.consumed <= it.window);
        it.taken++;
        it.unacknowledged = true;
        mux.uncovered = true
    :: else /* it is counted, and thrown away */
    fi
}

inline on_count(at_least) {
    require(no_protocol_error, at_least <= field[1] && field[1] <= it.sent);
    it.delivered = field[1];
    require(delivered_is_true, it.delivered <= theirs.taken)
}

inline on_answer() {
    if
    :: kind == Accept -> it.stage = ACCEPTED; it.credit = it.credit + field[1]
    :: kind == Refuse && field[1] == NO_SERVICE -> reopen(UNOPENED)
    :: else -> require(no_protocol_error, kind == Refuse); forget(LOST)
    fi
}

inline on_control() {
    if
    :: kind == WindowUpdate && !it.heard_stop ->
        on_count(it.delivered);
        it.credit = it.credit + field[2]
    :: kind == Release && field[1] <= it.granted - it.received ->
        it.granted = it.granted - field[1];
        it.window = max(it.window - field[1], FIRST_WINDOW)
    :: kind == Eof && !it.heard_eof -> it.heard_eof = true
    :: kind == Stop && !it.heard_stop -> on_count(0); it.heard_stop = true
    :: kind == Reset && !it.heard_stop -> on_count(it.delivered); forget(LOST)
    :: kind == Reset && it.heard_stop -> forget(LOST)
    :: else -> require(no_protocol_error, false)
    fi;
    /* A peer that closed before our end of file waits for no confirmation. */
    if
    :: it.heard_eof && (!confirms || it.heard_stop && !it.said_eof) -> stop_at(it.received)
    :: else
    fi
}

/* Rule 15: this holds even if the stream has ended here, as frames may have crossed. */
inline on_any() {
    require(no_protocol_error, is_ours(field[0]) && field[0] < next_number ||
                               !is_ours(field[0]) && field[0] <= mux.their_highest);
    if
    :: kind == Accept || kind == Refuse ->
        require(no_protocol_error, waits_for(field[0]));
        mux.unanswered = mux.unanswered & ~(1 << field[0])
    :: else
    fi
}

inline on_frame() {
    s = (is_addressed(first) -> 0 : STREAMS - 1);
    on_any();
    if
    :: !is_addressed(it) /* rule 15: it is forgotten */
    :: else ->
        if
        :: kind == Data -> on_data()
        :: kind != Data && it.stage == OPENING -> on_answer()
        :: else -> on_control()
        fi;
        if
        :: is_known(it) && kind != Data -> review()
        :: else
        fi
    fi
}

inline receive(answer) {
    queue[me]?kind, field[0], field[1], field[2];
    printf("end %d reads %e for stream %d\n", me, kind, field[0]);
    muxes[peer].unsettled = muxes[peer].unsettled - !is_lazy(kind);
    if
    :: kind == Open -> on_open(answer)
    :: else -> on_frame()
    fi;
    s = 0
}

/* Rule 12: the session is always read, whatever the applications do. */
#define may_receive (len(queue[me]) > 0)
#define may_refuse  (faults > 0 && queue[me]?[Open, _, 0, _]) /* the first stream */

/* A session that ends may leave any of the last frames unread, so the peer learns at any moment. */
proctype End(bit me) {
    byte s;
    do
    :: d_step { may_receive -> receive(0) }
    :: d_step { may_refuse -> receive(NO_SERVICE) }
    :: d_step { may_refuse -> receive(BUSY) }
    :: d_step { mux.uncovered -> reply() }
    :: d_step { mux.uncovered -> request() }
    :: d_step { IDLE && !mux.ended && !has_streams && is_settled -> end_session(WAS_IDLE) }
    :: d_step { faults > 0 && !mux.ended -> fault(); end_session(PATIENCE) }
    :: d_step { muxes[peer].ended && !mux.ended -> end_session(muxes[peer].ended) }
    od
}

/* Rule 16 is left open: any stream that can send may be the next. */
proctype Application(bit me; byte s) {
    do
    :: d_step { may_open && !mux.ended -> open() }
    :: d_step { live && has_data -> send_data() }
    :: d_step { live && has_eof -> it.said_eof = true; send(Eof, it.number, 0, 0) }
    :: d_step { live && has_unread -> read(it.window) }
    :: d_step { live && has_unread && GROWTH -> read(FIRST_WINDOW + GROWTH) }
    :: d_step { live && it.owes_update -> send_update() }
    :: d_step { live && surplus > 0 -> release() }
    :: d_step {
        live && confirms && it.heard_eof && it.consumed == it.received && !it.said_stop ->
        stop_at(it.consumed); review()
       }
    :: d_step { live && may_fail && !it.said_stop -> close() }
    :: d_step { live && may_fail -> abort() }
    :: d_step { is_known(it) && mux.ended -> on_session_end() }
    od
}

/* A stream is over at both ends, and was opened unless the session ended first. */
#define is_over(s) (!is_known(streams[2 * s]) && !is_known(streams[2 * s + 1]) && \
                    (muxes[0].ended || streams[2 * s + opener_of(s)].stage != UNOPENED))

/* Rule 13: a flush returns even if the peer's application never reads. */
#define first_is_done (STALLED -> streams[0].delivered == streams[0].sent : is_over(0))
#define last_is_done  (STREAMS == 1 || is_over((STREAMS - 1)))

bool finished;

init {
    atomic {
        do /* any number up to the bound, so that no run is rescued by a fault to spare */
        :: faults < FAULTS -> faults++
        :: break
        od;
        streams[INITIATOR].written = FORTH;
        streams[NONINITIATOR].written = BACK;
        run End(INITIATOR);
        run End(NONINITIATOR);
        run Application(INITIATOR, 0);
        run Application(NONINITIATOR, 0);
#if STREAMS == 2
        streams[2 + SECOND_OPENER].written = SECOND;
        run Application(INITIATOR, 1);
        run Application(NONINITIATOR, 1);
#endif
    }
    timeout -> /* nothing more can happen */
    finished = first_is_done && last_is_done && !muxes[0].unanswered && !muxes[1].unanswered
}

/* No run gets stuck, and none goes on for ever. No fairness is assumed. */
ltl progress { eventually finished }
