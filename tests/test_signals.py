"""The thread that waits for stop signals."""

import signal
from unittest import mock

from mobistream.system.lifecycle import StopSignals

IGNORED_BY_DEFAULT = {"SIGCHLD", "SIGCONT", "SIGINFO", "SIGIO", "SIGURG", "SIGWINCH"}  # on macOS


def test_the_thread_is_woken_by_a_signal_that_macos_does_not_discard():
    spy = mock.patch.object(signal, "pthread_kill", wraps=signal.pthread_kill)
    with spy as kill, StopSignals().catching(lambda: None):
        pass
    _, sent = kill.call_args.args
    assert sent.name not in IGNORED_BY_DEFAULT
