"""How many unsent bytes a direct link leaves in the kernel, against a model of Linux's queue."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from mobistream.links.flow import TcpChunkSize
from mobistream.system import tcp

MSS = 1448


def queue_at_wakeups(monkeypatch, megabits):
    """What is still unsent each time that a busy link is woken, after the first hundred times."""
    rate, burst = megabits * 125_000, MSS * (1 if megabits < 1.2 else 2)
    kernel, left = SimpleNamespace(now=0.0, unsent=0, limit=0, wake=None), []
    loop = SimpleNamespace(
        time=lambda: kernel.now,
        add_writer=lambda _, wake, since: setattr(kernel, "wake", lambda: wake(since)),
        remove_writer=lambda _: None,
    )
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
    monkeypatch.setattr(tcp, "unsent", lambda _: kernel.unsent)
    monkeypatch.setattr(tcp, "queued", lambda _: kernel.unsent)
    monkeypatch.setattr(tcp, "limit_unsent", lambda _, count: setattr(kernel, "limit", count))
    with socket.socket() as sock:
        chunks = TcpChunkSize(sock, lambda: left.append(kernel.unsent))
        while len(left) < 500:
            kernel.unsent += chunks.size
            if not chunks.sent(chunks.size):
                while 2 * kernel.unsent >= kernel.limit:
                    kernel.unsent -= (count := min(burst, kernel.unsent))
                    kernel.now += count / rate
                kernel.wake()
    return left[100:]


@pytest.mark.parametrize("megabits", [5, 10, 20])
def test_a_busy_link_never_looks_idle_to_the_congestion_control(monkeypatch, megabits):
    left = queue_at_wakeups(monkeypatch, megabits)
    assert min(left) >= MSS and max(left) < 0.02 * megabits * 125_000


@pytest.mark.parametrize("megabits", [0.064, 0.256])
def test_a_slow_link_keeps_less_than_two_segments_waiting(monkeypatch, megabits):
    assert max(queue_at_wakeups(monkeypatch, megabits)) < 2 * MSS
