"""A simulated robot that the given peers drive: python robot.py PEER...

No command arrives late, so silence is all that an outage can bring. The robot then stops.
"""

import asyncio
import struct
import sys

import mobistream

COMMAND = struct.Struct("!f")  # metres a second
STOP_AFTER = 0.3


class Wheels(asyncio.DatagramProtocol):
    speed, stopping = 0.0, None

    def datagram_received(self, data, addr):
        self.set_speed(*COMMAND.unpack(data))
        if self.stopping:
            self.stopping.cancel()
        self.stopping = asyncio.get_running_loop().call_later(STOP_AFTER, self.set_speed, 0.0)

    def set_speed(self, speed):
        if speed != self.speed:
            self.speed = speed
            print(f"driving at {speed:g} m/s" if speed else "stopped", flush=True)


async def main(peers):
    async with mobistream.Endpoint() as endpoint:
        server = await endpoint.create_datagram_server(Wheels, "drive", allow=peers)
        print(f"serving as {endpoint.id} on port {endpoint.port}", flush=True)
        await server.serve_forever()


asyncio.run(main(sys.argv[1:]))
