/* What both models share. Each process acts for the end `me`. */

#define INITIATOR    0
#define NONINITIATOR 1
#define NONE         7
#define peer         (1 - me)

/* As arithmetic, because Spin can't pass a conditional expression to an inline. */
#define max(a, b) ((a) + ((b) - (a)) * ((b) > (a)))

/* A failed search names the property. */
inline require(property, holds) {
    property = holds;
    assert(property)
}

hidden byte once_and_in_order; /* each byte is passed on in its place */
hidden byte no_protocol_error; /* neither end has cause to raise ProtocolError */

/* The frame that was last read. Like all that is hidden, it means nothing between steps. */
hidden byte kind, field[3];
