"""Five banks trade while they roam, and are audited two ways: python bank.py

Each bank is a process on loopback that takes requests on stdin, and ends when stdin does.
"""

import asyncio
import contextlib
import json
import random
import sys
from asyncio.subprocess import PIPE

import mobistream

BANKS, OPENING_BALANCE, ROUNDS = 5, 1000, 10


class Bank:
    def __init__(self):
        self.balance = OPENING_BALANCE

    def deposit(self, sender, amount):
        self.balance += amount

    async def trade(self, group):
        with contextlib.suppress(mobistream.snapshot.GroupError):  # another bank has shut
            while True:
                amount = random.randint(0, self.balance // 4)
                # No snapshot can come between these two lines, as there is no `await`.
                group.send(random.choice(group.members), amount)
                self.balance -= amount
                await group.drain()
                await asyncio.sleep(0.002)

    async def run(self, requests):
        identity = mobistream.Identity.generate()
        async with mobistream.Endpoint(identity, listen="127.0.0.1:0") as endpoint:
            answer(f"{endpoint.id}@127.0.0.1:{endpoint.port}")
            members = await requests.get()
            group = mobistream.snapshot.Group(
                endpoint, "bank", members, state=lambda: self.balance, on_message=self.deposit
            )
            async with group, asyncio.TaskGroup() as tasks:
                tasks.create_task(self.trade(group))
                while True:
                    answer(await self.handle(await requests.get(), endpoint, group))

    async def handle(self, request, endpoint, group):
        if request == "balance":
            return self.balance
        await endpoint.migrate(to="127.0.0.1:0")  # every link drops, and the old port is gone
        shot = await group.snapshot()
        return endpoint.port, shot.states, sum(map(sum, shot.in_flight.values()))


def answer(value):
    print(json.dumps(value), flush=True)


async def run_bank():
    stdin, requests = asyncio.StreamReader(), asyncio.Queue()
    protocol = asyncio.StreamReaderProtocol(stdin)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(Bank().run(requests))
        async for line in stdin:
            requests.put_nowait(json.loads(line))
        running.cancel()


def send(bank, request):
    bank.stdin.write(f"{json.dumps(request)}\n".encode())


async def receive(bank):
    if not (line := await bank.stdout.readline()):
        raise ChildProcessError(f"the bank with process id {bank.pid} ended early")
    return json.loads(line)


async def ask(bank, request):
    send(bank, request)
    return await receive(bank)


async def audit(banks):
    members = [await receive(bank) for bank in banks]
    for bank in banks:
        send(bank, members)
    print(f"{BANKS} banks share {BANKS * OPENING_BALANCE}. Each round one moves, then audits.\n")
    print(f"{'move':22}{'balances':>{5 * BANKS}}   in flight   snapshot   naive poll")
    for round in range(ROUNDS):
        await asyncio.sleep(0.1)
        poll = sum([await ask(bank, "balance") for bank in banks])
        mover = round % BANKS
        port, states, in_flight = await ask(banks[mover], "move and snapshot")
        balances = [states[member.partition("@")[0]] for member in members]
        move, columns = f"bank {mover + 1} to port {port}", "".join(f"{b:5}" for b in balances)
        print(f"{move:22}{columns} + {in_flight:9} = {sum(balances) + in_flight:8}{poll:13}")


async def main():
    banks = []
    try:
        for _ in range(BANKS):
            # In a session of its own, so that Ctrl-C reaches only us.
            command = sys.executable, __file__, "--bank"
            options = {"stdin": PIPE, "stdout": PIPE, "start_new_session": True}
            banks.append(await asyncio.create_subprocess_exec(*command, **options))
        await audit(banks)
    finally:
        for bank in banks:
            bank.stdin.close()
        for bank in banks:
            await bank.wait()


with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(run_bank() if sys.argv[1:] == ["--bank"] else main())
