"""What a link expects of the event loop, over real sockets."""

import asyncio
import errno
from unittest import mock

import pytest

from mobistream.identity import Identity
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.frames import SESSION, Ping
from mobistream.system.host import Host


async def closing_of(link):
    closed = asyncio.Event()
    link.when_closed(lambda _: closed.set())
    await closed.wait()


async def two_ends():
    """The end that was dialled, which has not spoken yet, and the end that dialled."""
    host, identity, accepted = Host(), Identity.generate(), asyncio.Queue()
    listener = await host.listen(
        Address("127.0.0.1", 0),
        lambda: Link(TlsContext(identity), SESSION, on_connected=accepted.put_nowait),
    )
    theirs = Link(TlsContext(Identity.generate()), SESSION, expect=identity.id)
    await host.connect(listener.address, theirs)
    await theirs.secured()
    theirs.send([Ping()])
    ours = await accepted.get()
    listener.close()
    assert await ours.receive() == Ping()
    return ours, theirs


async def test_finishing_a_link_closes_it_even_if_its_hello_meets_a_reset():
    ours, theirs = await two_ends()
    ours.pause_reading()  # so that writing is what finds the reset
    theirs.drop()
    await closing_of(theirs)
    ours.finish()

    await closing_of(ours)
    assert str(ours.error) == "closed by this end"


async def test_a_link_that_breaks_just_as_it_gets_room_logs_no_error():
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    ours, theirs = await two_ends()
    theirs.attach(mock.Mock())
    ours.attach(mock.Mock(on_room=Link.drop))
    while ours.room:
        ours.send([bytes(ours.room)])

    await asyncio.gather(closing_of(ours), closing_of(theirs))
    assert not errors


@pytest.mark.parametrize(("close", "code"), [(Link.finish, None), (Link.drop, errno.ECONNRESET)])
async def test_only_a_link_that_is_finished_closes_in_good_order(close, code):
    ours, theirs = await two_ends()
    closed = asyncio.gather(closing_of(ours), closing_of(theirs))
    await asyncio.sleep(0)
    close(ours)
    await closed
    assert theirs.error.errno == code
    assert isinstance(theirs.error, ConnectionResetError), "so that a dialler treats both alike"
