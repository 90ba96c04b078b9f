"""Reloading an endpoint through the product's own save, encode, decode and restore.

In `serve`, the programs that use the streams outlive a reload behind their sockets. Here they hold
a `Stream` and its `StreamState`. So those objects are used again, after everything in them that is
not the program's has been overwritten with what was restored.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

from mobistream.peers import table
from mobistream.protocol.mux import Mux
from mobistream.protocol.stream import StreamState
from mobistream.reload.endpoint import flush_pending, restore_runtime, save_runtime
from mobistream.runtime import SHUTDOWN
from mobistream.saved import SavedState
from mobistream.tasks import Tasks
from tests.internals import runtime_of, start_over
from tests.reload.states import handed_over


async def reload(life):
    """Nothing here waits until the new runtime has taken over."""
    node, endpoint = life.node, life.endpoint
    if life.ending or not (endpoint and (old := runtime_of(endpoint))):
        return
    flush_pending(old.table)
    unread = [end.stream for end in node.run.ends if end.life is life and end.state.unread]
    streams = list(dict.fromkeys([*old.table.streams.values(), *unread]))
    saved = handed_over(SavedState(1, save_runtime(old, streams), (), ()))
    _count(node.run.counts, saved.runtime)
    drivers = {stream: stream.driver for stream in streams}

    endpoint._host = life.machine = node.machine = node.machine.exec()
    _disconnect(old, streams)
    start_over(endpoint, saved)
    new = runtime_of(await endpoint.__aenter__())
    _keep_the_program(old, new)
    with _using_again(streams):
        restore_runtime(new, saved.runtime, functools.cache(node.allows))
    for stream, driver in drivers.items():
        _keep_watching(stream, driver)
    life.servers.clear()
    await node.serve(life)
    await old.aclose()


def _count(counts, saved):
    counts["work", "reloads"] += 1
    counts["work", "reloads in an outage"] += any(d.session.absent_for for d in saved.drivers)
    counts["work", "closing sessions saved"] += sum(bool(d.session.loss) for d in saved.drivers)
    counts["work", "streams saved"] += len(saved.channels)
    counts["work", "unanswered opens saved"] += sum(not c.state.accepted for c in saved.channels)


def _disconnect(old, streams):
    """End the old runtime's sessions and openings, without the streams hearing of it."""
    for stream in streams:
        stream.core.window.close()
    old.table.streams.clear()
    old.table.opening.clear()
    for peer in old.table.peers.values():
        while peer.openers:
            _, opener = peer.openers.popitem()
            opener._unanswered.clear()
            opener._waiting.clear()
            opener.close()
    for driver in old.table.drivers.values():
        driver.connection.streams, driver.connection.mux = {}, Mux(driver.initiator)
    old.table.give_up(SHUTDOWN)


def _keep_the_program(old, new):
    """Its handlers go on, and leaving still owes it the losses that it has not seen."""
    new.handlers, old.handlers = old.handlers, Tasks()
    new.table.unseen_losses = old.table.unseen_losses


def _keep_watching(stream, old_driver):
    if stream.core.over:
        stream.driver = old_driver  # by which the verdict finds its other end
    elif old_driver and stream.driver:
        old_driver.period.next = stream.driver.period
        stream.driver.followers |= old_driver.followers


@contextlib.contextmanager
def _using_again(streams):
    in_order, restore = iter(streams), StreamState.restore

    def old_state(saved, window):
        nonlocal stream
        stream = next(in_order)
        state, restored = stream.core, restore(saved, window)
        restored.watched = state.watched  # by the program's transport
        if restored.loss == state.loss:
            restored.loss = state.loss  # the verdict tells a session's loss by its identity
        if restored.flow:  # The program's transport holds that object too.
            state.flow.__init__(restored.flow.counts)
            restored.flow = state.flow
        for field in dataclasses.fields(state):
            setattr(state, field.name, getattr(restored, field.name))
        return state

    def old_stream(*arguments):
        programs = {name: getattr(stream, name) for name in ("transport", "waiters", "_error")}
        stream.__init__(*arguments)
        vars(stream).update(programs)
        return stream

    stream = None
    with (
        mock.patch.object(StreamState, "restore", old_state),
        mock.patch.object(table, "LiveStream", old_stream),
    ):
        yield
