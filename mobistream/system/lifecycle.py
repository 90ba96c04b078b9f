"""This process's file descriptors and stop signals, and how they outlive a reload's `exec`."""

import contextlib
import os
import resource
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import Protocol, TypeVar

from mobistream.saved import Descriptor

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
# An unused signal wakes the waiting thread. macOS discards any that is ignored by default.
_WAKE = signal.SIGVTALRM
COUNT_EVERY, COUNT_WHEN_FULL = 1.0, 0.05


class StopSignals:
    """Owns the signals that stop a command, which a reload can hold back for the next program.

    Only a signal that every thread blocks outlives `exec`, and libraries start threads of their
    own. So all threads block them from the start, and one waits for them.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self._is_held = False
        self._wanted: set[signal.Signals] = set()
        self._on_stop: Callable[[], object] = lambda: None
        self._waiter: threading.Thread | None = None

    @contextlib.contextmanager
    def catching(self, on_stop: Callable[[], object]) -> Iterator[None]:
        """Each signal calls `on_stop` on a thread. Enter this before any other thread starts."""
        # A signal that is ignored stays so, as SIGHUP must under nohup.
        ignored = {each for each in STOP_SIGNALS if signal.getsignal(each) is signal.SIG_IGN}
        self._wanted = {*STOP_SIGNALS, _WAKE} - ignored
        self.received, self._on_stop = [], on_stop
        before = signal.pthread_sigmask(signal.SIG_SETMASK, self._wanted)
        if not self._is_held:
            self.release()
        try:
            yield
        finally:
            self._stop_waiting()
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def hold(self) -> None:
        """Until `release`, a signal that is not yet in `received` stays pending in the kernel."""
        self._is_held = True
        self._stop_waiting()

    def release(self) -> None:
        self._is_held = False
        if not self._waiter:
            self._waiter = threading.Thread(target=self._wait, name="signals", daemon=True)
            self._waiter.start()

    def _stop_waiting(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and waiter.ident:
            signal.pthread_kill(waiter.ident, _WAKE)
            waiter.join()

    def _wait(self) -> None:
        while True:
            if (number := signal.sigwait(self._wanted)) != _WAKE:
                self.received.append(number)
                self._on_stop()
            elif not self._waiter:
                return


class Holder(Protocol):
    def fileno(self) -> int:
        """The descriptor, which is negative once it is closed."""


T = TypeVar("T", bound=Holder)


class Handover:
    """Owns the names of the listeners and locks that stay open for the next program.

    Whoever opens one first tries to `take` it from the last program, and then calls `keep`.
    """

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[Holder, str] = weakref.WeakKeyDictionary()
        self._inherited: list[Descriptor] = []

    def keep(self, name: str, holder: T) -> T:
        self._names[holder] = name
        return holder

    def kept(self) -> tuple[Descriptor, ...]:
        every = (Descriptor(name, holder.fileno()) for holder, name in self._names.items())
        return tuple(each for each in every if each.number >= 0)

    def inherit(self, descriptors: Iterable[Descriptor]) -> None:
        self._inherited += descriptors

    def take(self, name: str) -> int | None:
        """Several may share a name, such as listeners on port 0. They come in their first order."""
        for each in self._inherited:
            if each.name == name:
                self._inherited.remove(each)
                return each.number
        return None

    def take_socket(self, name: str) -> socket.socket | None:
        """Take a socket, and keep it for the next program too."""
        if (number := self.take(name)) is None:
            return None
        sock = socket.socket(fileno=number)
        sock.setblocking(False)
        return self.keep(name, sock)

    def close_untaken(self) -> None:
        while self._inherited:
            os.close(self._inherited.pop().number)


stop_signals, handover = StopSignals(), Handover()


def prepare_descriptors() -> None:
    # Each connection takes a descriptor, and the usual soft limit is 1024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # After `>&-` a socket would take stdout's number, and libuv aborts on closing that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def max_dials() -> int:
    """Foreground and background dials may each hold this many descriptors."""
    return min(max(_limit() // 16, 8), 256)


def max_strangers() -> int:
    """So many incoming links may be not yet known to be for a stream, like every new resume."""
    return min(2 * max_dials(), 256)


class Descriptors:
    """Admits a stream only if enough descriptors stay free for dials and pending connections.

    Counting them takes time, so between counts each new stream is assumed to take two. So is each
    of the `promised` streams, which have been admitted and have yet to open their sockets.
    """

    def __init__(self) -> None:
        self._spare = 0
        self._count_at = -inf

    def admit_stream(self, now: float, promised: Callable[[], int]) -> bool:
        if now >= self._count_at:
            reserve = 2 * max_dials() + max_strangers()
            self._spare = _limit() - _in_use() - 2 * promised() - reserve
            self._count_at = now + (COUNT_EVERY if self._spare > 0 else COUNT_WHEN_FULL)
        if self._spare <= 0:
            return False
        self._spare -= 2
        if self._spare <= 0:
            self._count_at = now
        return True


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft if soft > 0 else 1 << 20


def _in_use() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except (FileNotFoundError, PermissionError):  # A sandbox hides them.
        return 0
    except OSError:  # Not even one is left.
        return _limit()
