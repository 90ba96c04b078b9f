"""What goes wrong. Each fault is a coroutine that returns once it has been mended."""

import asyncio
import contextlib
import errno

from mobistream.links.events import SLEPT_AFTER
from tests.verify.simulation.scenario import spread


async def move(node, seconds):
    node.move()


async def move_of_all(node, seconds):
    for each in node.run.endpoints:
        if not each.place.fixed:
            each.move()


async def unplug(node, seconds):
    node.machine.unplug()
    await asyncio.sleep(seconds)
    node.move()


async def rebind(node, seconds):
    node.machine.rebind()


async def reset(node, seconds):
    node.machine.cut()


async def one_sided_reset(node, seconds):
    """One connection fails here, and its other end is not told."""
    if connections := list(node.machine.connections):
        node.run.dice.choice(connections).fail(OSError(errno.ETIMEDOUT, "timed out"), tell=False)


async def black_hole(node, seconds):
    with _raised(node.line, mute=1, deaf=1):
        await asyncio.sleep(seconds)


async def black_hole_out(node, seconds):
    with _raised(node.line, mute=1):
        await asyncio.sleep(seconds)


async def black_hole_in(node, seconds):
    with _raised(node.line, deaf=1):
        await asyncio.sleep(seconds)


async def delay_spike(node, seconds):
    lag = spread(node.run.dice, 0.05, 5)
    node.run.tell(f"{node.name}'s packets take {lag:.3f} s longer")
    with _raised(node.line, lag=lag):
        await asyncio.sleep(seconds)
    await asyncio.sleep(lag)  # for the last slow packets


async def suspend(node, seconds):
    """A closed lid: nothing runs, the clock stands still, and it may wake somewhere else."""
    with _frozen(node, seconds, lost_time=seconds):
        await black_hole(node, seconds)
        if not node.place.fixed and node.run.dice.random() < 0.5:
            node.move()


async def freeze(node, seconds):
    """A stopped process: its kernel still takes connections and bytes, and its clock runs on."""
    with _frozen(node, seconds, lost_time=0):
        await asyncio.sleep(seconds)


def _restart(how):
    async def restart(node, seconds):
        node.busy = True
        await node.stop(how)
        await asyncio.sleep(seconds)
        node.start()
        await asyncio.sleep(1e-6)
        node.busy = False

    restart.__name__ = f"restart_after_{how.replace(' ', '_')}"
    return restart


RESTARTS = [_restart(how) for how in ("leave", "exception", "kill", "power cut")]
INSTANT = [move, move_of_all, rebind, reset, one_sided_reset]
OUTAGES = [black_hole, black_hole_out, black_hole_in, unplug, suspend, freeze]
EXCLUSIVE = [suspend, freeze, *RESTARTS]
USUAL = 2 * [move] + 3 * INSTANT + 2 * OUTAGES + 3 * [delay_spike] + RESTARTS


async def strike(run, *, long=False):
    """Wait for a moment, do one thing to one node, and record the trouble that it made."""
    dice, scenario = run.dice, run.scenario
    if dice.random() < 0.85:  # or most would only keep streams from opening
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(run.flowing.wait(), scenario.span + scenario.handshakes)
    await asyncio.sleep(dice.uniform(0, scenario.span))
    if dice.random() < 0.4:  # aim at a handshake
        await asyncio.wait([run.next_dial()], timeout=scenario.span / 2)
        await asyncio.sleep(dice.uniform(0, 4 * scenario.round_trip))
    node = dice.choice(run.endpoints if long or dice.random() < 0.8 else run.nodes)
    fault = dice.choice([f for f in (OUTAGES if long else USUAL) if _can_suffer(node, f)])
    seconds = spread(dice, 0.01, dice.choice([scenario.span, 3, 20, 200]))
    if long:
        seconds = scenario.long_outage * dice.choice([0.86, 1.15])
    kind = fault.__name__.replace("_", " ")
    run.tell(f"{node.name}: {kind}" + ("" if fault in INSTANT else f" for {seconds:.3f} s"))
    run.counts["fault", f"nameserver: {kind}" if node is run.nameserver else kind] += 1
    began_at = run.loop.now
    await fault(node, seconds)
    for each in run.endpoints if fault is move_of_all else [node]:
        run.troubles.append((began_at, run.loop.now, each))
    if fault not in INSTANT:
        run.tell(f"{node.name}: {kind} is over")


def _can_suffer(node, fault):
    if fault is rebind:
        return node.place.nat
    if fault in (move, move_of_all, unplug):
        return not node.place.fixed
    return not (node.busy and fault in EXCLUSIVE)


@contextlib.contextmanager
def _raised(line, **amounts):
    for name, amount in amounts.items():
        setattr(line, name, getattr(line, name) + amount)
    yield
    for name, amount in amounts.items():
        setattr(line, name, getattr(line, name) - amount)


@contextlib.contextmanager
def _frozen(node, seconds, lost_time):
    node.busy = True
    node.machine.program.freeze()
    yield
    node.machine.program.thaw(lost_time)
    node.busy = False
    if seconds > SLEPT_AFTER:
        node.machine.wake()
