"""Looking up names. The loop's own look-ups would hold up exit until a dead server times out."""

import asyncio
import socket
import threading
from concurrent.futures import Future


async def resolve(name: str) -> list[str]:
    result: Future[list[str]] = Future()
    result.set_running_or_notify_cancel()

    def look_up() -> None:
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except OSError as error:
            result.set_exception(error)
        except UnicodeError:
            result.set_exception(socket.gaierror(socket.EAI_NONAME, "that is no valid host name"))
        else:
            result.set_result(list(dict.fromkeys(str(address[0]) for *_, address in found)))

    threading.Thread(target=look_up, name="mobistream dns", daemon=True).start()
    return await asyncio.wrap_future(result)
