"""Two real `Session`s, and the frames between them.

end      one end: its session, with stand-ins for the driver and the clock
links    the links, and the frames in flight on them
world    both ends and the links, and every move that can come next
checks   what must hold in every state, and wherever things come to rest
words    a move as a line of a trace
"""
