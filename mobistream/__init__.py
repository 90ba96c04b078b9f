"""An asyncio byte stream over TCP that survives either end, or both, changing address."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mobistream import blocking as blocking
    from mobistream import snapshot as snapshot
    from mobistream import testing as testing
    from mobistream.access import ANYONE as ANYONE
    from mobistream.access import FLEET as FLEET
    from mobistream.endpoint import Endpoint as Endpoint
    from mobistream.errors import ConfigError as ConfigError
    from mobistream.errors import PeerRefused as PeerRefused
    from mobistream.errors import PeerUnreachable as PeerUnreachable
    from mobistream.errors import StreamLost as StreamLost
    from mobistream.fleet.listing import MemberInfo as MemberInfo
    from mobistream.identity import Identity as Identity
    from mobistream.protocol.reasons import Reason as Reason
    from mobistream.server import Server as Server
    from mobistream.settings import Settings as Settings
    from mobistream.stream import DatagramStats as DatagramStats
    from mobistream.stream import State as State
    from mobistream.stream import Stats as Stats
    from mobistream.stream import Stream as Stream
else:
    # Each is imported on first use, so that a command or a program pays only for what it needs.
    _MODULES = "blocking", "snapshot", "testing"
    _HOMES = {
        "ANYONE": "access",
        "ConfigError": "errors",
        "DatagramStats": "stream",
        "Endpoint": "endpoint",
        "FLEET": "access",
        "Identity": "identity",
        "MemberInfo": "fleet.listing",
        "PeerRefused": "errors",
        "PeerUnreachable": "errors",
        "Reason": "protocol.reasons",
        "Server": "server",
        "Settings": "settings",
        "State": "stream",
        "Stats": "stream",
        "Stream": "stream",
        "StreamLost": "errors",
    }
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__():
        return [*globals(), *_MODULES, *_HOMES]
