/* The session (session.py; rules 1 to 10, and closing): each end sends its bytes while links break.
 *
 * Whatever happens, they arrive once and in order, and the ends agree on the checkpoint. Once the
 * faults stop the transfer or the close finishes, even if one end can't be dialled.
 */

#ifndef FORTH
#define FORTH 1 /* bytes from the initiator */
#endif
#ifndef BACK
#define BACK 1 /* bytes to it */
#endif
#ifndef WRAP
#define WRAP 3
#endif
#ifndef FAULTS
#define FAULTS 1
#endif
#ifndef CLOSE
#define CLOSE false /* either end or both close at any moment, and giving up is a fault */
#endif

#include "parts/ends.pml"
#include "parts/links.pml"
#include "parts/checkpoints.pml"
#include "parts/tidy.pml"

mtype:State = { OPEN, DRAINING, CLOSING, CLOSED };

typedef Session {
    mtype:State state = OPEN;
    bool has_shaken_hands;
    bool will_close;
    bool said_close; /* on this link */
    bool drains      /* it closed that way, and has not given up. For the properties only */
}

Session sessions[2];
bool somebody_gave_up; /* for the properties only */

#define self    sessions[me]
#define exists  (me == INITIATOR || self.has_shaken_hands)
#define running (self.state == OPEN || self.state == DRAINING)

hidden byte drain_delivers; /* an open end that hears a draining end's `close` has all its bytes */
hidden byte close_is_heard; /* an open end outlives its peer's session only if that gave up */

/* Closing */

inline enter(new_state) {
    self.state = new_state;
    self.will_close = false;
    printf("end %d is ", me); printm(self.state); printf("\n")
}

inline on_close() {
    require(drain_delivers,
        self.state != OPEN || !sessions[peer].drains || ours.received == other.written);
    enter(CLOSED)
}

inline give_up() {
    fault();
    somebody_gave_up = true;
    self.drains = false;
    enter(CLOSED)
}

#define owes_close (self.state != OPEN && connected && !self.said_close)
#define drained    (self.state != DRAINING || ours.cursor == ours.written)

/* What an end does after every step, without waiting. */
inline pump() {
    if
    :: owes_close && drained -> self.said_close = true; send(Close, 0)
    :: else
    fi;
    if
    :: self.state == CLOSED -> drop(links[me].dialled); drop(links[me].current)
    :: else
    fi;
    self.said_close = self.said_close && connected
}

/* Handshakes */

/* The noninitiator can be dialled at least until it has the session. */
#define reachable  (peer != undiallable || !sessions[NONINITIATOR].has_shaken_hands)
#define wants_link (exists && self.state != CLOSED && may_dial)

/* Rule 9: data may follow at once, before the answer says what the peer lacks. */
inline greet() {
    dial();
    kind = (self.has_shaken_hands -> Resume : Start);
    send_handshake(links[me].dialled, kind);
    if
    :: running ->
        send_on(links[me].dialled, Seek, ours.cursor, 0, 0);
        ours.sent_early = ours.cursor;
        ours.sends_early = true
    :: else
    fi
}

hidden byte early; /* how far we have sent on the link that is being taken, or NONE */

inline shake_hands(link) {
    early = (link == links[me].dialled -> ours.sent_early : NONE);
    take(link);
    ours.sends_early = false;
    self.has_shaken_hands = true;
    self.said_close = false;
    if
    :: running -> take_state(or_zero(early))
    :: else
    fi;
    if
    :: kind != ResumeOk -> send_handshake(link, ResumeOk)
    :: else
    fi;
    if
    :: running && ours.cursor != early -> send(Seek, ours.cursor)
    :: else
    fi
}

inline on_handshake(link) {
    receive_handshake(link);
    if
    :: kind == Close -> /* a refusal */
        drop(link);
        if
        :: !connected -> on_close()
        :: else /* we have got another link meanwhile */
        fi
    :: kind != Close && self.state == CLOSED -> send_on(link, Close, 0, 0, 0); drop(link)
    :: kind != Close && self.state != CLOSED && is_fresh(me, theirs.number) -> shake_hands(link)
    :: else -> drop(link)
    fi
}

inline on_frame() {
    receive(links[me].current);
    if
    :: kind == Close -> on_close()
    :: kind == Data && running -> on_data()
    :: kind == Seek && running -> on_seek()
    :: kind == Request && running -> on_request()
    :: kind == Reply && running -> on_reply()
    :: else
    fi
}

/* Patience bounds every state, so left to run out anywhere it would make `progress` trivial. Unless
 * as a fault, it runs out only here: the peer has ended the session, and can't be asked.
 */
#define out_of_patience (sessions[peer].state == CLOSED && wants_link && !reachable)

#define sending       (running && may_send(links[me].current))
#define sending_early (running && ours.sends_early && may_send(links[me].dialled))

proctype End(bit me) {
    do
    :: d_step { sending && has_data -> send_data(links[me].current); pump() }
    :: d_step { sending_early && has_data -> send_data(links[me].dialled); ours.sent_early++ }
    :: d_step { sending && may_request -> request() }
    :: d_step { wants_link && reachable -> greet() }
    :: atomic {
        if
        :: d_step { readable(links[me].current) -> on_frame() }
        :: choose_link(handshake_waits); d_step { on_handshake(chosen) }
        :: choose_link(may_break); d_step { broke(chosen) }
        :: d_step { self.will_close && exists -> self.drains = true; enter(DRAINING) }
        :: d_step { self.will_close && exists -> enter(CLOSING) }
        :: d_step { CLOSE && faults > 0 && exists && self.state != CLOSED -> give_up() }
        :: d_step {
            out_of_patience ->
            require(close_is_heard, self.state != OPEN || somebody_gave_up);
            enter(CLOSED)
           }
        fi;
        d_step { pump(); tidy() }
       }
    od
}

#define all_acked(e) (checkpoints[e].acked.sent == checkpoints[e].written)
#define is_over(e)   (sessions[e].state == CLOSED || e != INITIATOR && !sessions[e].has_shaken_hands)

bool finished;

init {
    atomic {
        checkpoints[INITIATOR].written = FORTH;
        checkpoints[NONINITIATOR].written = BACK;
        choose_network();
        if
        :: CLOSE -> sessions[INITIATOR].will_close = true
        :: CLOSE -> sessions[NONINITIATOR].will_close = true
        :: CLOSE -> sessions[INITIATOR].will_close = true; sessions[NONINITIATOR].will_close = true
        :: else
        fi;
        run End(INITIATOR);
        run End(NONINITIATOR)
    }
    timeout -> /* nothing more can happen */
    finished = (CLOSE -> is_over(0) && is_over(1) : all_acked(0) && all_acked(1))
}

/* No run gets stuck, and none goes on for ever. No fairness is assumed. */
ltl progress { eventually finished }
