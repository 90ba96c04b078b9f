"""A group as the application sees it: it runs the algorithm over the members' channels."""

import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self

from mobistream.endpoint import Endpoint
from mobistream.protocol.codec import ProtocolError
from mobistream.snapshot.algorithm import (
    MAX_MESSAGE,
    MAX_RUNNING,
    MemberFault,
    Message,
    Participant,
    Snapshot,
    pack,
    quote,
    unpack,
)
from mobistream.snapshot.membership import Channel, GroupError, Joiner, MemberList, StreamChannel


class Group:
    """Members that message each other, and can take a snapshot at any time. Use `async with`.

    Every member gives the same `name`, which it serves, and the same `members`, with or without
    itself. `state()` and `on_message(sender_id, message)` are plain functions, called on the loop.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        name: str,
        members: Iterable[str],
        *,
        state: Callable[[], object],
        on_message: Callable[[str, Any], object],
    ) -> None:
        _check_plain("state", state)
        _check_plain("on_message", on_message)
        self._endpoint = endpoint
        self._membership = MemberList(endpoint, name, members)
        self._on_message = on_message
        self._participant = Participant(
            endpoint.id, self.members, lambda: _call(state), self._transmit, self._finish
        )
        self._joiner: Joiner | None = None
        self._streams: list[StreamChannel] = []
        self._channels: dict[str, Channel] = {}
        self._running = False
        self._failure: BaseException | None = None  # Our own `on_message` raised this.
        self._reported: set[str] = set()  # The application knows that these members are gone.
        self._outcomes: dict[int, asyncio.Future[Snapshot | MemberFault]] = {}
        self._turns = asyncio.Semaphore(MAX_RUNNING)

    @property
    def members(self) -> tuple[str, ...]:
        """Every member's id, ours included, in the same order at each."""
        return self._membership.ids

    def send(self, peer: str, message: object) -> None:
        """Queue a msgpack value for a member. If this raises, nothing was sent."""
        self._check_running()
        channel = self._channels[self._membership.id_of(peer)]
        self._check_open(channel)
        channel.send(Message(pack(message, MAX_MESSAGE)))

    async def drain(self) -> None:
        """Wait until every channel has room."""
        await asyncio.sleep(0)  # Our own channel empties, and a loop of sends lets others run.
        self._check_running()
        for channel in [each for each in self._streams if each.full and not each.ending]:
            await channel.room()
            self._check_running()
            self._check_open(channel)

    async def snapshot(self) -> Snapshot:
        """Every member's state and every message in flight, as of one consistent cut."""
        async with self._turns:
            self._check_running()
            outcome = self._participant.fault or await self._run_snapshot()
        if isinstance(outcome, MemberFault):
            raise self._error(outcome)
        return outcome

    async def __aenter__(self) -> Self:
        if self._joiner:
            raise RuntimeError("a Group is entered only once: make another")
        self._joiner = Joiner(self._endpoint, self._membership, self._on_change)
        try:
            self._streams = await self._joiner.enter()
        except BaseException:
            self._joiner = None
            raise
        own = Channel(self._endpoint.id, self._on_change)
        self._channels = {channel.peer_id: channel for channel in (own, *self._streams)}
        self._running = True
        # No callback runs until the caller has the group, however quick the others were.
        for channel in self._streams:
            asyncio.get_running_loop().call_soon(self._on_change, channel)
            channel.transport.resume_reading()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._joiner
        self._joiner.close()
        try:
            if kind is None:
                self._on_change(self._channels[self._endpoint.id])
            self._running = False
            self._leave("left")
            if kind is None:
                await self._deliver()
        finally:
            for channel in self._streams:
                if channel.unacked:
                    channel.abort()

    def __repr__(self) -> str:
        return f"<Group {self._membership.name!r} of {len(self.members)}>"

    async def _run_snapshot(self) -> Snapshot | MemberFault:
        number = self._participant.start()
        self._outcomes[number] = asyncio.get_running_loop().create_future()
        try:
            return await self._outcomes[number]
        finally:
            del self._outcomes[number]
            self._participant.cancel(number)

    async def _deliver(self) -> None:
        await asyncio.gather(*(channel.deliver() for channel in self._streams))
        if self._endpoint.id not in self._reported:
            self._check_not_failed()
        for channel in self._streams:
            if channel.dropped_messages and channel.peer_id not in self._reported:
                cause = "is gone, and may lack our last messages"
                raise self._error(MemberFault(channel.peer_id, cause))

    def _leave(self, cause: str) -> None:
        self._participant.give_up(MemberFault(self._endpoint.id, cause))
        for channel in self._channels.values():
            channel.close()

    def _check_running(self) -> None:
        if not self._running:
            raise RuntimeError("this group is not running: use it inside `async with`")
        self._check_not_failed()

    def _check_not_failed(self) -> None:
        if self._failure:
            fault = MemberFault(self._endpoint.id, _failure_cause(self._failure))
            raise self._error(fault) from self._failure

    def _check_open(self, channel: Channel) -> None:
        if channel.ending:
            raise self._error(MemberFault(channel.peer_id, channel.ending))

    def _error(self, fault: MemberFault) -> GroupError:
        if self._channels[fault.member].ending or fault is self._participant.fault:
            self._reported.add(fault.member)
        return self._membership.error(fault)

    # The algorithm's outputs

    def _transmit(self, to: str, frame: object) -> None:
        self._channels[to].send(frame)

    def _finish(self, number: int, outcome: Snapshot | MemberFault) -> None:
        if not self._outcomes[number].cancelled():
            self._outcomes[number].set_result(outcome)

    # The algorithm's inputs

    def _on_change(self, channel: Channel) -> None:
        # What a callback sends to ourselves waits for the next turn of the loop.
        frames, channel.frames = channel.frames, deque()
        try:
            while frames and self._running and not self._failure:
                self._on_frame(channel.peer_id, frames.popleft())
        except ProtocolError as error:
            channel.abort(f"broke the group's protocol: {error}")
        if channel.ending:
            self._participant.give_up(MemberFault(channel.peer_id, channel.ending))
        for each in self._channels.values():
            while not each.full and (piece := self._participant.next_piece(each.peer_id)):
                each.send(piece)

    def _on_frame(self, sender: str, frame: object) -> None:
        if isinstance(frame, ProtocolError):
            raise frame
        self._participant.receive(sender, frame)
        if isinstance(frame, Message):
            message = unpack(frame.packed)
            try:
                _call(self._on_message, sender, message)
            except (Exception, asyncio.CancelledError) as error:
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """A message may be half applied, so no later snapshot could be trusted."""
        self._failure = error
        self._leave(_failure_cause(error))
        asyncio.get_running_loop().call_exception_handler(
            {"message": f"on_message failed in {self!r}", "exception": error}
        )


def _failure_cause(error: BaseException) -> str:
    return f"failed: its on_message raised {quote(error)}"


def _check_plain(name: str, callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"{name} must be a function, not {type(callback).__name__}")
    if any(map(inspect.iscoroutinefunction, (callback, type(callback).__call__))):
        raise TypeError(f"{name} can't be an async function: a snapshot could catch it halfway")


def _call(callback: Callable[..., object], *arguments: object) -> object:
    if inspect.iscoroutine(result := callback(*arguments)):
        result.close()
        raise TypeError("the callback gave a coroutine, and must be a plain function")
    return result
