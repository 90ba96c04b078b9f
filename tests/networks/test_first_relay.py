"""A new program asks for a relay before its nameserver has said where the peer is."""

import asyncio

import pytest

from mobistream.links.cache import needed_relay
from nameserver.relay import RelayService
from tests.internals import runtime_of
from tests.networks.test_finding import serving, visit
from tests.roaming.support import ROUND_TRIP

pytestmark = pytest.mark.virtual


def relays(monkeypatch):
    """The instance that each request for a relay has named."""
    named, request = [], RelayService.request
    monkeypatch.setattr(
        RelayService, "request", lambda *all: named.append(all[-1].instance) or request(*all)
    )
    return named


async def test_a_relayed_stream_has_its_first_echo_after_nine_round_trips(world, monkeypatch):
    robot, laptop = (
        await serving(world, world.network.machine(nat=True)),
        world.network.machine(nat=True),
    )
    named = relays(monkeypatch)
    for _ in "unknown", "known to need the relay":
        assert (await visit(world, laptop, robot.id))[1] < 9.1 * ROUND_TRIP
    assert named == [b"", b""]


async def test_a_peer_that_was_reached_directly_costs_no_relay_until_it_needs_one(
    world, monkeypatch
):
    robot, laptop = await serving(world), world.network.machine(nat=True)
    await visit(world, laptop, robot.id)
    named = relays(monkeypatch)
    await visit(world, laptop, robot.id)
    assert not named
    for nat in True, False:
        world.machine_of(robot).nat = nat
        world.machine_of(robot).move()
        await asyncio.sleep(1)
        await visit(world, laptop, robot.id)
        assert needed_relay(laptop, robot.id) == nat


async def test_a_nameserver_that_cannot_choose_is_asked_for_the_instance(world, monkeypatch):
    """That is so if the id has two servers, and always for a nameserver of 0.2.0."""
    machine, identity = world.network.machine(nat=True), world.identity()
    for service in "web", "echo":
        robot = await serving(world, machine, identity, service)
    named = relays(monkeypatch)
    assert (await visit(world, world.network.machine(nat=True), identity.id))[1] < 1
    assert named == [b"", runtime_of(robot).links.instance]
