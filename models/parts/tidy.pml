/* Not part of the protocol. Each step here merges states that neither end could tell apart. */

hidden byte at, end, moved[4];

/* A stale greeting stays stale. If its dialler has left too, closing its link affects nobody. */
inline drop_stale_greetings() {
    for (at : 0 .. 2 * LINKS - 1) {
        if
        :: handshake[at].number && !is_fresh(at % 2, handshake[at].number) &&
           !heard[at ^ 1] && links[at % 2].dialled != at / 2 -> cut(at)
        :: else
        fi
    }
}

/* Numbers are only compared, so a counter can start again when none of its own is on its way. */
inline renumber() {
    for (end : 0 .. 1) {
        if
        :: handshake[end].number || handshake[2 + end].number || handshake[4 + end].number
        :: else -> links[1 - end].numbered = 0; links[end].highest_taken = 0
        fi
    }
}

inline move_down(direction) {
    heard[direction - 2] = heard[direction];
    copy_state(handshake[direction - 2], handshake[direction]);
    do
    :: len(wire[direction]) > 0 ->
        wire[direction]?moved[0], moved[1], moved[2], moved[3];
        wire[direction - 2]!moved[0], moved[1], moved[2], moved[3]
    :: else -> break
    od;
    cut(direction)
}

/* Links differ only in what they hold, so those in use move to the lowest numbers. */
inline close_gaps() {
    at = 1;
    do
    :: at < LINKS && unused(at - 1) && !unused(at) ->
        printf("(link %d is now link %d)\n", at, at - 1);
        for (end : 0 .. 1) {
            move_down(2 * at + end);
            links[end].current = links[end].current - (links[end].current == at);
            links[end].dialled = links[end].dialled - (links[end].dialled == at)
        }
        at = 1
    :: at == LINKS -> break
    :: else -> at++
    od
}

inline tidy() {
    drop_stale_greetings();
    renumber();
    close_gaps();
    skip
}
