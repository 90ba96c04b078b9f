"""The signals that stop a command, which a reload can hold back for the next program.

Only a signal that every thread blocks outlives `exec`, and libraries start threads of their own.
So all threads block them from the start, and one waits for them.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
# Nothing else uses it. One that is ignored by default won't do, as macOS discards it when sent.
_WAKE = signal.SIGVTALRM


class StopSignals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self._is_held = False
        self._wanted: set[signal.Signals] = set()
        self._on_stop: Callable[[], object] = lambda: None
        self._waiter: threading.Thread | None = None

    @contextlib.contextmanager
    def catching(self, on_stop: Callable[[], object]) -> Iterator[None]:
        """Call `on_stop` for each, from another thread. Enter this before any thread starts."""
        ignored = {each for each in STOP_SIGNALS if signal.getsignal(each) is signal.SIG_IGN}
        self._wanted = {*STOP_SIGNALS, _WAKE} - ignored  # as SIGHUP is under nohup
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
        """Until `release`, any that is not in `received` by now stays pending in the kernel."""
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


stop_signals = StopSignals()
