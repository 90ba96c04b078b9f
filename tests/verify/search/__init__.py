"""An exhaustive search of the real code: of two `Session`s, two `Mux`es or two `Connection`s.

Each layer gets the faults that bear on its rules, as all of them at once make too many states.

    scenarios   the bounds of each search
    snapshot    objects as a value, so that they can be compared and restored
    moves       the kinds of move, and how an end runs one
    explore     breadth first through all states, and then a look for cycles
    session/    two sessions, and the links between them
    mux/        two multiplexers, and a reliable queue each way
    connection  two whole connections, and one link after another
    bugs        mistakes to plant in the protocol, to show that the search can fail

Only the ends touch private attributes, which they need to stop the clock.
Run `python -m tests.verify.search --help` to search with other bounds.
"""
