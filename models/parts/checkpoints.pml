/* Positions and checkpoints (checkpoints.py and buffers.py; rules 1 to 3, and 8 to 10).
 *
 * As in the code, an end holds true counts, and learns the peer's only modulo WRAP. A data frame is
 * one byte, whose value is its position. Only the property `once_and_in_order` looks at that.
 */

#define IDS    3
#define WINDOW (WRAP - 1) /* rule 10: the largest that is allowed */

typedef Checkpoints {
    byte written;
    byte cursor;
    byte reported;          /* what the peer last said it had, or `acked.sent` if that is later */
    byte sent_early = NONE; /* the cursor of the link that we dialled, until it is answered */
    bool sends_early;       /* no other link has been taken since that dial */
    byte received;
    byte incoming = NONE;   /* the position of the next byte on the current link */
    Checkpoint acked;
    Checkpoint pend;
    bool pending
}

Checkpoints checkpoints[2];

#define ours       checkpoints[me]
#define other      checkpoints[peer] /* for the properties only */
#define next_id(n) ((n + 1) % IDS)
#define or_zero(n) (n * (n != NONE))

/* The code keeps the highest cursor so far. Its upper bound serves here, and takes no state. */
#define furthest (ours.acked.sent + WINDOW)

hidden byte nothing_is_freed_early;    /* a checkpoint covers only what has really been received */
hidden byte ends_agree;                /* on the checkpoint, unless one end is one ahead */
hidden byte positions_are_unambiguous; /* a position from the wire is read as it was meant */

hidden byte new_sent, new_received;

/* A frame holds the true count, but only for the check: the end is given it modulo WRAP. */
inline unwrap(count, meant, lowest, highest) {
    count = lowest + (meant % WRAP + WRAP - lowest % WRAP) % WRAP;
    require(no_protocol_error, count <= highest);
    require(positions_are_unambiguous, count == meant)
}

/* Data */

#define has_data (ours.cursor < ours.written && ours.cursor < ours.acked.sent + WINDOW)

inline send_data(link) {
    send_on(link, Data, ours.cursor, 0, 0);
    ours.cursor++
}

/* Rule 9: the peer's data goes on from here, which may be a part that we have. */
inline on_seek() {
    unwrap(ours.incoming, field[0], max(ours.received - WINDOW, 0), ours.received)
}

/* Rule 9: only a byte that is new is passed on. */
inline on_data() {
    require(no_protocol_error, ours.incoming != NONE);
    if
    :: ours.incoming == ours.received ->
        require(once_and_in_order, field[0] == ours.received);
        ours.received++
    :: else
    fi;
    ours.incoming++
}

/* Checkpoints */

inline forget_pend() {
    ours.pending = false;
    ours.pend.id = 0;
    ours.pend.sent = 0;
    ours.pend.received = 0
}

inline commit(new_id, its_sent, its_received) {
    ours.acked.id = new_id;
    ours.acked.sent = its_sent;
    ours.acked.received = its_received;
    ours.reported = max(ours.reported, ours.acked.sent);
    printf("end %d commits (%d, %d, %d)\n", me, new_id, its_sent, its_received);
    forget_pend();
    require(nothing_is_freed_early, ours.acked.sent <= other.received);
    require(ends_agree, ours.acked.id == next_id(other.acked.id) ||
        ours.acked.id == other.acked.id && ours.acked.sent == other.acked.received &&
        ours.acked.received == other.acked.sent)
}

/* Rule 1. When to ask is left open, which covers every trigger and timer. */
#define may_request (ours.cursor != ours.acked.sent && !ours.pending)

/* Rule 9: the link's position, since the peer's cursor may still be behind `received`. */
#define link_position max(or_zero(ours.incoming), ours.acked.received)

inline request() {
    ours.pending = true;
    ours.pend.id = next_id(ours.acked.id);
    ours.pend.sent = ours.cursor;
    ours.pend.received = link_position;
    send_on(links[me].current, Request, ours.pend.id, ours.pend.sent, ours.pend.received)
}

/* Rule 2: the replier commits first. Rule 3: when requests cross, the initiator's wins. */
inline on_request() {
    require(no_protocol_error, field[0] == next_id(ours.acked.id) && ours.incoming != NONE);
    if
    :: ours.pending && me == INITIATOR
    :: else ->
        unwrap(new_sent, field[2], ours.acked.sent, ours.cursor);
        unwrap(new_received, field[1], link_position, ours.incoming);
        commit(field[0], new_sent, new_received);
        send(Reply, ours.acked.id)
    fi
}

inline on_reply() {
    require(no_protocol_error, ours.pending && field[0] == ours.pend.id);
    commit(ours.pend.id, ours.pend.sent, ours.pend.received)
}

/* Changing links */

inline send_handshake(link, frame) {
    links[me].numbered++;
    send_on(link, frame, 0, 0, 0);
    if
    :: heard[outward(link)] ->
        handshake[outward(link)].number = links[me].numbered;
        handshake[outward(link)].acked.id = ours.acked.id;
        handshake[outward(link)].acked.sent = ours.acked.sent;
        handshake[outward(link)].acked.received = ours.acked.received;
        handshake[outward(link)].received = ours.received
    :: else
    fi
}

/* Rule 8. The code does this at the next dial or handshake, and reads none of it till then. */
inline forget_link() {
    forget_pend();
    ours.incoming = NONE;
    ours.cursor = ours.reported
}

inline forget_dial() {
    links[me].dialled = NONE;
    ours.cursor = (ours.sends_early -> ours.reported : ours.cursor);
    ours.sent_early = NONE;
    ours.sends_early = false
}

/* Rule 8: skip what the peer has, or will have from this link. Then adopt a checkpoint whose reply
 * was lost.
 */
inline take_state(at_least) {
    unwrap(ours.reported, theirs.received, ours.acked.sent, furthest);
    ours.cursor = max(ours.reported, at_least);
    if
    :: theirs.acked.id == next_id(ours.acked.id) ->
        unwrap(new_sent, theirs.acked.received, ours.acked.sent, ours.cursor);
        unwrap(new_received, theirs.acked.sent, ours.acked.received, ours.received);
        commit(theirs.acked.id, new_sent, new_received)
    :: theirs.acked.id == ours.acked.id ->
        require(ends_agree, theirs.acked.sent == ours.acked.received &&
                            theirs.acked.received == ours.acked.sent)
    :: else /* we are ahead, and the peer adopts ours */
    fi
}
