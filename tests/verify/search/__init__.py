"""An exhaustive search of the real code: of two `Session`s, or of two `Mux`es.

The two together have too many states, so the simulation covers that.

    scenarios   the bounds of each search
    snapshot    objects as a value, so that they can be compared and restored
    moves       the kinds of move, and how an end runs one
    explore     breadth first through all states, and then a look for cycles
    session/    two sessions, and the links between them
    mux/        two multiplexers, and a reliable queue each way
    bugs        mistakes to plant in the protocol, to show that the search can fail

Only the two `end` modules touch private attributes, which they need to stop the clock.
Run `python -m tests.verify.search --help` to search with other bounds.
"""
