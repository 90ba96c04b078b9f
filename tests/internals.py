"""The only way by which tests look inside a running endpoint, so that its parts can move."""

from mobistream import runtime as _runtime
from mobistream import server as _server
from mobistream.peers.inquiry import INQUIRE_AFTER
from mobistream.protocol.connection import IDLE_TIMEOUT
from mobistream.server import MAX_ROOMY_PER_PEER
from mobistream.stream import LiveStream

__all__ = ["IDLE_TIMEOUT", "INQUIRE_AFTER", "MAX_ROOMY_PER_PEER", "LiveStream"]


def set_limit(monkeypatch, name, value):
    (module,) = (each for each in (_runtime, _server) if hasattr(each, name))
    monkeypatch.setattr(module, name, value)


def runtime_of(endpoint):
    """None unless it is running."""
    return endpoint._runtime


def start_over(endpoint, saved):
    """Let it be entered again, as the program that follows a reload."""
    endpoint._runtime, endpoint._saved = None, saved


def membership_of(endpoint):
    return runtime_of(endpoint).membership


def drivers_of(endpoint):
    return list(runtime_of(endpoint).table.drivers.values())


def streams_of(endpoint):
    """Unlike `endpoint.streams`, this has those that are still being opened."""
    return list(runtime_of(endpoint).table.streams.values())


def report_of(endpoint, stream):
    return runtime_of(endpoint).table.report(stream)


def end_sessions(endpoint):
    runtime_of(endpoint).table.give_up(_runtime.SHUTDOWN)


def leftovers_of(endpoint):
    """What streams have left behind. There should be nothing once all have ended."""
    runtime = runtime_of(endpoint)
    table, services = runtime.table, runtime.services
    found = {
        "streams": table.streams,
        "bridges": list(runtime.bridges),
        "openings": table.opening,
        "places": len(services._admitted) or services._places_by_peer or services._roomy,
        "budget": endpoint.settings.window_budget - table.budget.left,
        "peers": [peer for peer in table.peers.values() if peer.openers or not peer.drivers],
    }
    return {name: value for name, value in found.items() if value}
