"""Outages, moves and crashes on demand, in memory: no sockets, no root and no config."""

from mobistream.testing.network import Machine, Network
from mobistream.testing.world import End, Pair, VirtualLoop, World, pair, run

__all__ = ["End", "Machine", "Network", "Pair", "VirtualLoop", "World", "pair", "run"]
