"""What goes wrong. Each fault is a coroutine that returns once it has been mended."""

import asyncio
import contextlib
import errno
from dataclasses import dataclass
from math import inf

from mobistream.system.interfaces import SLEPT_AFTER
from tests.verify.simulation import reloading
from tests.verify.simulation.nodes import SERVICES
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
        node.run.most_lag = max(node.run.most_lag, node.line.lag)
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


async def reload(node, seconds):
    """The program is replaced, and the new one takes a while to start."""
    if not node.busy:
        node.busy = True
        await node.run.start(reloading.reload(node.life), node.machine.program)
        await freeze(node, seconds)


async def reload_of_all(node, seconds):
    await asyncio.gather(*(reload(each, seconds) for each in node.run.endpoints))


async def stop_serving(node, seconds):
    """One name is not served, so opens come back and are tried again."""
    service = node.run.dice.choice([each for each in SERVICES if each not in node.paused])
    node.paused.add(service)
    node.update_services()
    await asyncio.sleep(seconds)
    node.paused.remove(service)
    node.update_services()


async def revoke(node, seconds):
    """One peer may not use some names. The program says so at once, or leaves it to a resume."""
    run, began_at = node.run, node.run.loop.now
    peer = run.dice.choice([each for each in run.endpoints if each.identity is not node.identity])
    services = run.dice.choice([SERVICES, SERVICES[:1]])
    node.revoked = {(peer.identity.id, service) for service in services}
    run.revocations.append(revocation := Revocation(node, node.revoked, began_at))
    run.tell(f"{node.name} does not allow {peer.name} to use {services}")
    accepted = (end for end in run.ends if end.life.node is node and not end.opening)
    resumes = {
        end: end.stream.resumes
        for end in accepted
        if (end.stream.peer_id, end.stream.service) in node.revoked
    }
    if run.dice.random() < 0.5:
        node.check_access()
    await asyncio.sleep(seconds)
    for end, before in resumes.items():
        if end.stream.resumes > before and not end.state.over:
            run.fail(f"{end.name} was resumed for a peer that is not allowed")
    node.revoked, revocation.ended_at = set(), run.loop.now


@dataclass
class Revocation:
    node: object
    revoked: set
    began_at: float
    ended_at: float = inf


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
RELOADS = [reload, reload, reload_of_all]
EXCLUSIVE = [suspend, freeze, *RESTARTS]
USUAL = 2 * [move, revoke, *OUTAGES, *RESTARTS] + 3 * [*INSTANT, delay_spike, stop_serving]


async def strike(run, kinds=USUAL, *, long=False):
    """Wait for a moment, do one thing to one node, and record the trouble that it made."""
    dice, scenario = run.dice, run.scenario
    if dice.random() < 0.8:  # or most would only keep streams from opening
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(run.flowing.wait(), scenario.span + scenario.handshakes)
    await asyncio.sleep(dice.uniform(0, scenario.span) * dice.choice([0.1, 1, 1]))
    if aim := dice.choice([None, None, "dial", "dial", "open"]):
        await asyncio.wait([run.next(aim)], timeout=scenario.span / 2)
        await asyncio.sleep(dice.uniform(0, scenario.round_trip * (4 if aim == "dial" else 1)))
    node = dice.choice(
        run.endpoints if long or kinds is RELOADS or dice.random() < 0.8 else run.nodes
    )
    fault = dice.choice([f for f in (OUTAGES if long else kinds) if _can_suffer(node, f)])
    seconds = spread(dice, 0.01, dice.choice([scenario.span, 3, 20, 200]))
    if long:
        seconds = scenario.long_outage * dice.choice([0.86, 1.15])
    elif fault in RELOADS:
        seconds = spread(dice, 0.001, 1)
    kind = fault.__name__.replace("_", " ")
    run.tell(f"{node.name}: {kind}" + ("" if fault in INSTANT else f" for {seconds:.3f} s"))
    run.counts["fault", f"nameserver: {kind}" if node is run.nameserver else kind] += 1
    began_at = run.loop.now
    await fault(node, seconds)
    for each in run.endpoints if fault in (move_of_all, reload_of_all) else [node]:
        run.troubles.append((began_at, run.loop.now, each))
    if fault not in INSTANT:
        run.tell(f"{node.name}: {kind} is over")


def _can_suffer(node, fault):
    if fault is revoke:
        return node in node.run.endpoints and not node.revoked
    if fault is stop_serving:
        return node in node.run.endpoints and len(node.paused) < len(SERVICES)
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
