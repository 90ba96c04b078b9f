"""Who may use a service."""

import contextlib
import enum
import inspect
from collections.abc import Callable, Collection

from mobistream import log
from mobistream.ids import Contact


class Fleet(enum.Enum):
    FLEET = "fleet"


FLEET = Fleet.FLEET
"""As `allow`, or in its list, this lets in the members that the fleet's grants name."""

Allow = Collection[str | Fleet] | Callable[[str], bool] | Fleet


def ANYONE(peer_id: str) -> bool:
    """As `allow`, this lets in whoever can reach the endpoint."""
    return True


def predicate_of(
    allow: Allow, contact: Callable[[str], Contact], granted: Callable[[str], bool] | None = None
) -> Callable[[str], bool]:
    """Check `allow` now, and give a function that asks it afresh each time and never raises.

    `granted` asks the fleet's grants, if there is a fleet.
    """
    if allow is FLEET:
        allow = [FLEET]
    if callable(allow):
        if any(map(inspect.iscoroutinefunction, (allow, type(allow).__call__))):
            raise TypeError("allow can't be an async function: its coroutine would count as true")
        ask = allow
    elif isinstance(allow, str | bytes) or not isinstance(allow, Collection):
        raise TypeError(
            "allow takes a collection of peers such as ['laptop'], a function of the id, "
            f"mobistream.FLEET or mobistream.ANYONE, not {type(allow).__name__}"
        )
    else:
        peers = allow
        for peer in peers:
            if isinstance(peer, str):
                contact(peer)
            elif peer is not FLEET:
                raise TypeError(f"allow holds {peer!r}, where a nickname or an id belongs")
            elif not granted:
                raise ValueError("allow has FLEET, but this is no member: run `mobistream join`")

        def matches(peer: str | Fleet, peer_id: str) -> bool:
            if peer is FLEET:
                return granted is not None and granted(peer_id)
            with contextlib.suppress(ValueError):  # A member of that name may have been removed.
                return contact(peer).id == peer_id
            return False

        def ask(peer_id: str) -> bool:
            return peer_id in peers or any(matches(peer, peer_id) for peer in peers)

    def allows(peer_id: str) -> bool:
        try:
            answer: object = ask(peer_id)
            if inspect.isawaitable(answer):
                if inspect.iscoroutine(answer):
                    answer.close()
                raise TypeError("allow gave an awaitable instead of an answer")
            return bool(answer)
        except Exception:
            log.logger.exception("allow failed, so %s is refused", peer_id)
            return False

    return allows
