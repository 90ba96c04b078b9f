"""Reloading an endpoint through the product's own save, encode, decode and restore.

In `serve`, the programs that use the streams outlive a reload behind their sockets. Here they hold
a `Stream`, a `Channel` and a `StreamState`. So those objects are used again, after everything in
them that is not the program's has been overwritten with what was restored.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

from mobistream.protocol.mux import Mux
from mobistream.protocol.stream import StreamState
from mobistream.saved import SavedState
from mobistream.streams import admission, opening, saving
from mobistream.streams.shutdown import SHUTDOWN
from mobistream.tasks import Tasks
from tests.reload.states import handed_over


async def reload(life):
    """Nothing here waits until the new runtime has taken over."""
    node, endpoint = life.node, life.endpoint
    if life.ending or not (endpoint and (old := endpoint._runtime)):
        return
    unread = [end for end in node.run.ends if end.life is life and end.state.has_unread]
    for stream in list(old.streams.values()):
        stream.transport.send_batch()
    streams = old.streams | {end.channel: end.stream for end in unread}
    saved = handed_over(SavedState(1, old.save(list(streams)), (), ()))
    _count(node.run.counts, saved.runtime)
    drivers = {channel: channel.driver for channel in streams}

    endpoint._host = life.machine = node.machine = node.machine.exec()
    _disconnect(old, streams)
    endpoint._runtime, endpoint._saved = None, saved
    new = (await endpoint.__aenter__())._runtime
    _keep_the_program(old, new)
    with _using_again(streams):
        new.restore(saved.runtime, functools.cache(node.allows))
    for channel, driver in drivers.items():
        _keep_watching(channel, driver)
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
    for channel in streams:
        channel.state.window.close()
    for opener in set(old.opening._openers.values()):
        for stop_its_timer in opener._unanswered.values():
            stop_its_timer()
        opener._unanswered.clear()
        opener._waiting.clear()
        opener.close()
    for peer in old._table._peers.values():
        peer.openers.clear()
    for driver in old._table.drivers.values():
        driver.streams, driver._allows, driver._mux = {}, {}, Mux(driver.initiator)
    old._table.give_up(SHUTDOWN)


def _keep_the_program(old, new):
    """Its handlers go on, and leaving still owes it the losses that it has not seen."""
    new.handlers, old.handlers = old.handlers, Tasks()
    shutdown = new._shutdown = old._shutdown
    shutdown._table, shutdown._streams = new._table, new.streams
    new.opening.on_loss = shutdown.note_loss


def _keep_watching(channel, old_driver):
    if channel.state.over:
        channel.driver = old_driver  # by which the verdict finds its other end
    elif old_driver:
        old_driver.period.next = channel.driver.period
        channel.driver.watchers |= old_driver.watchers


@contextlib.contextmanager
def _using_again(streams):
    channels, restore = iter(streams), StreamState.restore

    def old_state(saved, window):
        nonlocal channel
        channel = next(channels)
        state, restored = channel.state, restore(saved, window)
        if restored.loss == state.loss:
            restored.loss = state.loss  # the verdict tells a session's loss by its identity
        for field in dataclasses.fields(state):
            setattr(state, field.name, getattr(restored, field.name))
        return state

    def old_channel(*arguments):
        programs = {name: getattr(channel, name) for name in ("on_change", "_waiters", "_error")}
        channel.__init__(*arguments)
        vars(channel).update(programs)
        return channel

    def old_stream(channel, on_loss=None):
        return streams[channel]

    channel = None
    with (
        mock.patch.object(StreamState, "restore", old_state),
        mock.patch.object(saving, "Channel", old_channel),
        mock.patch.object(opening, "Stream", old_stream),
        mock.patch.object(admission, "Stream", old_stream),
    ):
        yield
