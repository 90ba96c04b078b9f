"""Opening a serial device, and saying what to do if that fails."""

import asyncio
import errno
import os
import termios

from mobistream.protocol.addresses import LineAddress

_NO_PORT = "it is no serial port: check the path"
_CAUSES = {
    errno.ENOENT: "there is no such device: plug it in, or check the path",
    errno.EBUSY: "it is busy: stop the other program that has it open",
    errno.EACCES: "permission denied: join the group that owns it, often dialout",
    errno.ENOTTY: _NO_PORT,
    errno.EISDIR: _NO_PORT,
}


async def open_device(address: LineAddress, protocol: asyncio.Protocol) -> None:
    """Raw, 8N1 and without flow control, and locked against other programs."""
    try:
        import serialx
    except ImportError:
        cause = "serial lines need an extra: pip install 'mobistream[serial]'"
        raise _failure(address, errno.ENOSYS, cause) from None
    # This class, unlike serialx's functions, only ever opens a local path.
    loop = asyncio.get_running_loop()
    transport = serialx.SerialTransport(loop, protocol)  # type: ignore[abstract]
    try:
        await transport.connect(path=address.device, baudrate=address.baud, exclusive=True)
    except (OSError, termios.error) as error:
        code = error.args[0] if isinstance(error.args[0], int) else errno.EIO
        raise _failure(address, code, _CAUSES.get(code) or os.strerror(code)) from None
    except serialx.SerialException as error:
        raise _failure(address, errno.EINVAL, str(error)) from None


def _failure(address: LineAddress, code: int, cause: str) -> OSError:
    return OSError(code, f"cannot open {address.device}: {cause}")
