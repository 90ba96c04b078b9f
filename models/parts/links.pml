/* The network, and which link carries the session (resume.py, rules 4 to 7).
 *
 * A link is two ordered wires. It breaks by one end dropping it. The other end then reads any
 * prefix of what was on its way, and notices whenever it likes. A handshake frame may wait on its
 * wire while later links come and go.
 */

#define LINKS 3 /* at once, counting dead ones that still hold frames */
#define QUEUE 8 /* frames on a wire. No end ever waits for room: needing more fails the search */

mtype = { Start, Resume, ResumeOk, Close, Request, Reply, Seek, Data };

typedef Checkpoint { byte id; byte sent; byte received }
typedef ResumeState { byte number; Checkpoint acked; byte received }
typedef Links { byte current = NONE; byte dialled = NONE; byte numbered; byte highest_taken }

Links links[2];

/* These three have an element for each direction of each link. */
chan wire[2 * LINKS] = [QUEUE] of { mtype, byte, byte, byte };
ResumeState handshake[2 * LINKS]; /* the body of the handshake frame on that wire */
bool heard[2 * LINKS];            /* the end that the wire runs to has not dropped the link */

#define inward(link)  (2 * (link) + me)
#define outward(link) (2 * (link) + peer)

byte faults;      /* still to come */
byte undiallable; /* an end, or NONE */

hidden byte chosen;
hidden ResumeState theirs, blank;

#define connected      (links[me].current != NONE)
#define unused(link)   (!heard[2 * (link)] && !heard[2 * (link) + 1])
#define may_dial       (!connected && links[me].dialled == NONE && unused(LINKS - 1))
#define readable(link) (link != NONE && len(wire[inward(link)]) > 0)

/* An answer to our dial, or the peer's greeting on a new link. */
#define handshake_waits(link) (readable(link) && link != links[me].current)

/* What is sent to an end that has dropped the link has no effect, so it need not be sent. */
#define may_send(link) (link != NONE && heard[outward(link)])

/* To notice that is no fault. To lose a `close` is one, or a refusal could be lost for ever. */
#define peer_dropped(link) (!heard[outward(link)] && !wire[inward(link)]?[Close, _, _, _])
#define in_use(link)       (link == links[me].current || link == links[me].dialled)
#define may_break(link) \
    (heard[inward(link)] && (peer_dropped(link) || in_use(link) && faults > 0))

/* Rule 6 */
#define is_fresh(end, number) (number > links[end].highest_taken)

/* Any number of faults up to the bound, so that no run is rescued by a fault to spare. */
inline choose_network() {
    do
    :: faults < FAULTS -> faults++
    :: break
    od;
    if
    :: undiallable = NONE
    :: undiallable = INITIATOR
    :: undiallable = NONINITIATOR
    fi
}

#define choose_link(condition) \
    if :: condition(0) -> chosen = 0 :: condition(1) -> chosen = 1 :: condition(2) -> chosen = 2 fi

inline fault() {
    faults--;
    printf("FAULT at end %d\n", me)
}

inline send_on(link, frame, first, second, third) {
    printf("end %d sends %e(%d, %d, %d) on link %d\n", me, frame, first, second, third, link);
    if
    :: heard[outward(link)] -> wire[outward(link)]!frame, first, second, third
    :: else
    fi
}

inline send(frame, value) {
    send_on(links[me].current, frame, value, 0, 0)
}

inline receive(link) {
    wire[inward(link)]?kind, field[0], field[1], field[2];
    printf("end %d reads %e on link %d\n", me, kind, link)
}

inline copy_state(to, from) {
    to.number = from.number;
    to.acked.id = from.acked.id;
    to.acked.sent = from.acked.sent;
    to.acked.received = from.acked.received;
    to.received = from.received
}

inline receive_handshake(link) {
    receive(link);
    copy_state(theirs, handshake[inward(link)]);
    copy_state(handshake[inward(link)], blank)
}

inline cut(direction) {
    heard[direction] = false;
    copy_state(handshake[direction], blank);
    do
    :: len(wire[direction]) > 0 -> wire[direction]?_, _, _, _
    :: else -> break
    od;
    skip
}

inline drop(link) {
    if
    :: link != NONE ->
        printf("end %d drops link %d\n", me, link);
        cut(inward(link));
        if
        :: link == links[me].current -> links[me].current = NONE; forget_link()
        :: link == links[me].dialled -> forget_dial()
        :: else
        fi
    :: else
    fi
}

/* A reset, a silence, a probe or an answer's timer, whether or not the link was really dead. */
inline broke(link) {
    if
    :: peer_dropped(link)
    :: else -> fault()
    fi;
    drop(link)
}

/* Rules 4 and 5: an end dials only once it has stopped reading its old link. */
inline dial() {
    links[me].dialled = (unused(0) -> 0 : (unused(1) -> 1 : 2));
    heard[inward(links[me].dialled)] = true;
    heard[outward(links[me].dialled)] = true
}

/* Rule 7: the link of a fresh handshake frame becomes the current one. */
inline take(link) {
    links[me].highest_taken = theirs.number;
    drop(links[me].current);
    links[me].current = link;
    if
    :: link == links[me].dialled -> forget_dial()
    :: link != links[me].dialled && me == NONINITIATOR -> drop(links[me].dialled)
    :: else /* the initiator keeps its own dial, as the peer may have taken that one meanwhile */
    fi
}
