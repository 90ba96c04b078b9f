"""Two real `Mux`es with one or two streams, and a reliable queue each way.

end      one end: its multiplexer, with stand-ins for the application and the clock
world    both ends and the queues, and every move that can come next
checks   what must hold in every state, and wherever things come to rest
words    a move as a line of a trace
"""
