"""A stream joined to a socket. End of file passes each way, and a loss is a reset each way.

It works the socket itself, because an asyncio transport gives up reading when a write fails, and
a program that has closed may still have bytes on their way to us.
"""

import asyncio
import contextlib
import os
import socket
import weakref
from collections.abc import Callable
from typing import cast

from mobistream.protocol.codec import Chunks
from mobistream.protocol.reasons import Reason
from mobistream.saved import SavedBridge
from mobistream.system import local, tcp
from mobistream.tasks import Timer
from mobistream.transport import OwnProtocol, StreamTransport

HIGH_WATER = 1 << 14
# A socket that we neither read nor write can't wake us when it is reset.
POLL_INTERVAL = 1.0
# After a loss, what had arrived waits for the program to read it. The program's writes are dropped
# meanwhile, as it may be stuck in one. If it only writes, for this long or this much, it is reset.
POLLS_BEFORE_RESET, BYTES_BEFORE_RESET = 30, 16 << 20


class Bridge(OwnProtocol):
    """Owns one socket, and is the protocol of one stream.

    The socket (`plug`) and the stream (`connection_made`) may come in either order.
    """

    def __init__(self, on_end: Callable[["Bridge"], None]) -> None:
        # These say what it is for, in case of a reload.
        self.target = self.peer = self.service = ""
        self.sock: socket.socket | None = None
        self.transport: StreamTransport | None = None
        self.lent: weakref.ref[socket.socket] | None = None  # This is the application's end.
        self.receiver = local.LocalReceiver()
        self.input_over = asyncio.Event()  # No more will be read from the socket.
        self.input_complete = False  # The program has ended its output, and its FIN was dropped.
        self.ended = False
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._timer = Timer(self._poll)
        self._unsent = bytearray()
        self._reading = self._writing = self._stream_full = False
        self._peer_ended = False  # The stream's end of file has come.
        self._output_over = False  # We have passed on the end of file, or the program has closed.
        self._confirmed = False  # The peer has been told how much the program's kernel took.
        self._confirm_wait = 0.001
        self._passed = 0  # The socket has taken this many bytes.
        self._stream_over = self._stream_failed = False
        self._idle_polls = self._dropped = 0  # Both count from the program's last read.

    def plug(self, sock: socket.socket) -> None:
        self.sock = sock
        sock.setblocking(False)
        if self.ended:
            sock.close()
        elif self.transport:
            self.transport.resume_reading()
        self._update()

    def take_over(
        self, sock: socket.socket, transport: StreamTransport, input: bytearray, unsent: bytearray
    ) -> None:
        """Follow another protocol, which has read `input` and `unsent`, and passed on neither."""
        self.sock, self._unsent = sock, unsent
        self._passed = transport.core.consumed - len(unsent)
        transport.restart(self)
        if input:
            transport.write(input)

    def lend(self) -> socket.socket:
        """Plug in one end of a new pair, and give the other for the application to use."""
        ours, theirs = local.pair()
        self.lent = weakref.ref(theirs)
        self.plug(ours)
        return theirs

    def may_miss_a_loss(self) -> bool:
        """A reset tells the application nothing once it has closed its socket."""
        if not self.lent:
            return False
        return (theirs := self.lent()) is None or theirs.fileno() < 0

    def abort(self, reason: Reason = Reason.ABORTED, detail: str = "") -> None:
        """Reset the socket, and abort the stream."""
        self._end(reset=True)
        if self.transport:
            self.transport.fail(reason, detail)

    def save(self, channel: int | None) -> SavedBridge:
        """Whether the stream is over is told again by the stream."""
        return SavedBridge(
            self.sock.fileno() if self.sock else None,
            channel,
            self.target,
            self.peer,
            self.service,
            Chunks((self._unsent,)),
            self._passed,
            self.input_over.is_set(),
            self._peer_ended,
            self._output_over,
            self._confirmed,
        )

    def restore(self, saved: SavedBridge) -> None:
        """Call this before its stream starts."""
        self.target, self.peer, self.service = saved.target, saved.peer, saved.service
        self.sock = None if saved.descriptor is None else socket.socket(fileno=saved.descriptor)
        if self.sock:
            self.sock.setblocking(False)
        self._unsent, self._passed = bytearray().join(saved.unsent.chunks), saved.passed
        self._peer_ended, self._output_over = saved.peer_ended, saved.output_over
        self._confirmed = saved.confirmed
        if saved.input_over:
            self.input_over.set()

    # From the stream to the socket

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(StreamTransport, transport)
        self.transport.set_write_buffer_limits(HIGH_WATER)
        self.transport.stream.core.confirms = True
        if self.ended:
            self.abort()
        elif self._unsent or not self.sock:
            self.transport.pause_reading()
        self._update()

    def data_received(self, data: bytes) -> None:
        sent = 0 if self._unsent else self._send(data)
        if sent < len(data) and self.transport and not self._output_over:
            self._unsent += memoryview(data)[sent:]
            self.transport.pause_reading()
            self._update()

    def eof_received(self) -> bool:
        self._peer_ended = True
        self._finish_output()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        assert self.transport
        self._stream_over, self._stream_failed = True, self.transport.stream.error is not None
        self._stream_failed |= not self._peer_ended
        self._finish_output()

    def _finish_output(self) -> None:
        if self.sock and self.sock.family != socket.AF_UNIX and not self.ended:
            # Writable now means that all has left, so that a reset of ours can't destroy any.
            tcp.limit_unsent(self.sock, 1)
        elif not self.sock:
            self._end(reset=True)
        self._update()

    def _on_writable(self) -> None:
        assert self.sock and self.transport
        self._idle_polls = self._dropped = 0
        if self._unsent:
            del self._unsent[: self._send(self._unsent)]
            if not self._unsent:
                self.transport.resume_reading()
        else:
            if self._peer_ended:
                with contextlib.suppress(OSError):  # A read or a poll will say what happened.
                    self.sock.shutdown(socket.SHUT_WR)
            self._output_over = True
        self._update()

    def _send(self, data: bytes | bytearray) -> int:
        if self.sock and not self._output_over:
            try:
                sent = self.sock.send(data)
                self._passed += sent
                return sent
            except BlockingIOError:
                pass
            except OSError as error:
                self._on_error(error)
        return 0

    # From the socket to the stream

    def pause_writing(self) -> None:
        self._stream_full = True
        self._update()

    def resume_writing(self) -> None:
        self._stream_full = False
        self._update()

    @property
    def _cannot_write(self) -> bool:
        return bool(self.transport and self.transport.stream.error)

    def _on_readable(self) -> None:
        assert self.sock and self.transport
        try:
            data = self.receiver.receive(self.sock)
        except BlockingIOError:
            return
        except OSError as error:
            self._on_error(error)
            return
        if data:  # If a reset came right behind it, uvloop no longer watches the socket.
            self._timer.set(self._loop.time() + POLL_INTERVAL)
        if data and self._cannot_write:
            self._dropped += len(data)
            if self._dropped > BYTES_BEFORE_RESET:
                self.abort()
        elif data:
            self.transport.write(data)
        else:
            self.input_over.set()
            self.transport.write_eof()
            self._update()

    # Ending

    def _on_error(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError) or self.input_complete or self.input_over.is_set():
            # The program closed in good order, so what it sent before that still counts.
            self._unsent.clear()
            self._confirm()
            self._output_over = True
            self._watch(read=False, write=False)  # After an error, uvloop must be asked anew.
            self._update()
        else:
            self.abort(detail="its local connection was reset")

    def _confirm(self) -> None:
        if self.sock and self.transport and not self._confirmed:
            self._confirmed = True
            self.transport.stop_reading(max(self._passed - self._unacknowledged(), 0))
            self.transport.resume_reading()

    def _unacknowledged(self) -> int:
        """How many bytes the socket has yet to deliver. TCP counts our end of file as one more."""
        assert self.sock
        return max(local.unacknowledged(self.sock) - (self._output_over and self._peer_ended), 0)

    def _poll(self) -> None:
        assert self.sock
        self._idle_polls += bool(self._dropped)
        if code := self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._on_error(OSError(code, os.strerror(code)))
        elif self._idle_polls >= POLLS_BEFORE_RESET:
            self.abort()
        self._update()

    def _update(self) -> None:
        """Wait for just what can happen next."""
        if self.ended or not self.sock:
            return
        if self._stream_over and self._output_over:
            self._end(reset=self._stream_failed)
            return
        input_over = self.input_over.is_set()
        takes_input = bool(self.transport) and (self._cannot_write or not self._stream_full)
        has_output = bool(self._unsent or self._peer_ended or self._stream_over)
        self._watch(read=takes_input and not input_over, write=has_output and not self._output_over)
        if self._dropped or not self._reading:
            self._timer.set(self._loop.time() + POLL_INTERVAL)
        if self._output_over and not self._confirmed:
            # Bytes for a program that has closed bring a reset, and must not pass for delivered.
            if self._unacknowledged():
                self._confirm_wait = min(2 * self._confirm_wait, POLL_INTERVAL)
                self._timer.set(self._loop.time() + self._confirm_wait)
            else:
                self._confirm()
        if self.transport and input_over and self._confirmed:
            self.transport.close()

    def _watch(self, *, read: bool, write: bool) -> None:
        assert self.sock
        loop, descriptor = self._loop, self.sock.fileno()
        if read and not self._reading:
            loop.add_reader(descriptor, self._on_readable)
        elif self._reading and not read:
            loop.remove_reader(descriptor)
        if write and not self._writing:
            loop.add_writer(descriptor, self._on_writable)
        elif self._writing and not write:
            loop.remove_writer(descriptor)
        self._reading, self._writing = read, write

    def _end(self, *, reset: bool) -> None:
        if self.ended:
            return
        self.ended = self._output_over = True
        self.input_over.set()
        self._timer.cancel()
        self._unsent.clear()
        if self.sock:
            self._watch(read=False, write=False)
            tcp.reset_on_close(self.sock, reset)
            self.sock.close()
        self._on_end(self)
