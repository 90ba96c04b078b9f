"""The algorithm alone, with a seed deciding which channel moves next."""

import random
from collections import deque
from itertools import product

import msgpack
import pytest

from mobistream.protocol.codec import ProtocolError
from mobistream.snapshot import Snapshot
from mobistream.snapshot.algorithm import (
    MAX_RUNNING,
    Marker,
    MemberFault,
    Message,
    Participant,
    Piece,
    Ready,
)


class Banks:
    """A state is a balance, and the counts of messages sent to and received from each bank."""

    def __init__(self, size, seed=0):
        self.random = random.Random(seed)
        self.ids = list("abcde"[:size])
        self.channels = {pair: deque() for pair in product(self.ids, repeat=2)}
        self.states = {
            id: {"balance": 100, "sent": self.zeros(), "received": self.zeros()} for id in self.ids
        }
        self.members = {id: self.member(id) for id in self.ids}
        self.running, self.outcomes = [], []

    def zeros(self):
        return dict.fromkeys(self.ids, 0)

    def member(self, id):
        def finish(number, outcome):
            self.running.remove((id, number))
            self.outcomes.append(outcome)

        def send(to, frame):
            self.channels[id, to].append(frame)

        return Participant(id, self.ids, lambda: self.states[id], send, finish)

    def pay(self, sender, receiver):
        state = self.states[sender]
        amount = self.random.randint(0, state["balance"])
        packed = msgpack.packb([state["sent"][receiver], amount])
        self.channels[sender, receiver].append(Message(packed))
        state["balance"] -= amount
        state["sent"][receiver] += 1

    def start(self, id):
        self.running.append((id, self.members[id].start()))

    def cancel(self, id, number):
        self.running.remove((id, number))
        self.members[id].cancel(number)

    def step(self, sender, receiver):
        channel = self.channels[sender, receiver]
        if piece := self.members[sender].next_piece(receiver):
            channel.append(piece)
        if not channel:
            return False
        self.members[receiver].receive(sender, frame := channel.popleft())
        if isinstance(frame, Message):
            self.states[receiver]["balance"] += msgpack.unpackb(frame.packed)[1]
            self.states[receiver]["received"][sender] += 1
        return True

    def play(self, steps):
        for _ in range(steps):
            roll, (one, other) = self.random.random(), self.random.choices(self.ids, k=2)
            if roll < 0.2:
                self.pay(one, other)
            elif roll < 0.23 and not self.members[one].fault:
                self.start(one)
            elif roll < 0.24 and self.running:
                self.cancel(*self.random.choice(self.running))
            else:
                self.step(one, other)

    def settle(self, stalled=()):
        while sum(self.step(*pair) for pair in self.channels if pair not in stalled):
            pass

    def check(self, shot):
        money = sum(amount for messages in shot.in_flight.values() for _, amount in messages)
        assert money + sum(s["balance"] for s in shot.states.values()) == 100 * len(self.ids)
        for sender, receiver in self.channels:
            sent = shot.states[sender]["sent"][receiver]
            received = shot.states[receiver]["received"][sender]
            serials = [serial for serial, _ in shot.in_flight.get((sender, receiver), [])]
            assert received <= sent
            assert serials == list(range(received, sent))

    def held(self):
        return sum(member.held for member in self.members.values())


def test_every_interleaving_keeps_the_total_and_leaves_nothing_behind():
    shots = []
    for seed in range(250):
        banks = Banks(1 + seed % 5, seed)
        banks.play(300)
        banks.settle()
        assert (seed, banks.running, banks.held()) == (seed, [], 0)
        for shot in banks.outcomes:
            banks.check(shot)
        shots += banks.outcomes
    assert len(shots) > 1000
    assert 500 < sum(bool(shot.in_flight) for shot in shots) < len(shots)


def test_a_loss_that_one_member_sees_ends_every_snapshot_whole_or_failed():
    kinds = set()
    for seed in range(100):
        banks = Banks(4, seed)
        banks.play(400)
        banks.members["b"].give_up(MemberFault("a", "is gone"))
        banks.play(50)
        banks.settle(stalled=[("a", id) for id in banks.ids])
        assert (banks.running, banks.held()) == ([], 0)
        for outcome in banks.outcomes:
            kinds.add(type(outcome))
            if isinstance(outcome, Snapshot):
                banks.check(outcome)
            else:
                assert outcome == MemberFault("a", "is gone")
    assert kinds == {Snapshot, MemberFault}


def test_recordings_do_not_pile_up_at_a_member_that_hears_no_cancellations():
    banks = Banks(3)
    for _ in range(100):
        banks.start("a")
        banks.settle(stalled=[("a", "c")])
        banks.cancel(*banks.running[0])
    assert banks.members["c"].held == 1
    banks.settle()
    assert (banks.held(), banks.outcomes) == (0, [])


@pytest.mark.parametrize(
    "frame",
    [
        Ready(),
        b"raw data",
        MemberFault("stranger", "left"),
        Marker("stranger", 1, (1,)),
        Marker("b", 1, tuple(range(MAX_RUNNING + 1))),
        Piece(1, b"\xdd\x7f\xff\xff\xff", True),
        Piece(1, msgpack.packb([0, {"stranger": [1]}]), True),
        Piece(1, msgpack.packb([0, {"a": 1}]), True),
    ],
)
def test_a_frame_that_the_protocol_rules_out_is_refused(frame):
    banks = Banks(2)
    banks.start("a")
    with pytest.raises(ProtocolError):
        banks.members["a"].receive("b", frame)
    assert not banks.outcomes
