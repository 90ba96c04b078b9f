"""What each container of docker-compose.yml runs. The argument says which one it is."""

import asyncio

import click
from peer import Peer
from volume import NAMESERVER, PEERS, IdVolume

from mobistream import Identity
from mobistream.process import one_line_errors, run
from nameserver.daemon import Nameserver

TIME_LIMIT = 90


@click.command()
@click.argument("name", type=click.Choice([NAMESERVER, *PEERS]))
@one_line_errors()
def main(name: str) -> None:
    run(run_container(name))


async def run_container(name: str) -> None:
    identity = Identity.generate()  # the private key never leaves this process
    volume = IdVolume(name, identity.id)
    try:
        async with asyncio.timeout(TIME_LIMIT) as limit:
            if name == NAMESERVER:
                await serve_names(identity, volume)
            else:
                await Peer(name, identity, volume).run()
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"not finished after {TIME_LIMIT} seconds") from None
        raise


async def serve_names(identity: Identity, volume: IdVolume) -> None:
    ids = [await volume.id_of(name) for name in PEERS]
    async with Nameserver(identity, listen=":7400", allow=lambda id: id in ids) as nameserver:
        print(f"listening as {nameserver.contact}, for the {' and the '.join(PEERS)} only")
        for name in PEERS:
            await volume.until_gone(name)


if __name__ == "__main__":
    main()
