"""Drive the simulated robot for a second, across a move: python robot_driver.py ID[@HOST:PORT]"""

import asyncio
import struct
import sys

import mobistream


async def main(peer):
    async with mobistream.Endpoint() as endpoint:
        transport, _ = await endpoint.create_datagram_endpoint(
            asyncio.DatagramProtocol, peer, "drive"
        )
        for step in range(20):
            transport.sendto(struct.pack("!f", 1.5))
            if step == 10:
                await endpoint.migrate()  # as if the Wi-Fi had changed
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.5)  # The robot's count takes a moment to come.
        print(transport.get_extra_info("stream").stats.datagrams)


asyncio.run(main(sys.argv[1]))
