"""What the gateway serves itself."""

import json

import pytest

from mobistream import Endpoint
from mobistream.gateway import pages
from mobistream.ids import Contact
from tests.gateway.site import Connection, get, page
from tests.internals import drivers_of

pytestmark = pytest.mark.one_loop


@pytest.fixture(autouse=True)
def no_gap(monkeypatch):
    monkeypatch.setattr(pages, "SHORTEST_GAP", 0)
    monkeypatch.setattr(pages, "MEMBERS_A_SECOND", float("inf"))


async def listed(gateway):
    fleet = json.loads((await page(gateway, "/members"))[1])
    return fleet, {each["name"]: each for each in fleet["members"]}


async def test_the_list_has_each_member_and_costs_none_of_them_anything(site):
    await site.add("rover-10", "robots")
    site.home("desk").add_peer("friend", Contact(site.id("stranger")))
    fleet, members = await listed(gateway := await site.gateway())
    assert list(members) == ["desk", "friend", "rover-7", "rover-8", "rover-10"]
    assert members["rover-7"]["services"] == ["8080", "Metrics", "ssh", "web"]
    assert (members["rover-7"]["online"], members["rover-10"]["online"]) == (True, False)
    assert members["rover-7"]["version"] and members["rover-7"]["group"] == "robots"
    assert not (fleet["problem"] or fleet["links"])
    assert not any(drivers_of(robot) for robot in site.robots.values())
    await get(gateway, "http://rover-7.fleet/")
    ((id, link),) = (await listed(gateway))[0]["links"].items()
    assert (id, link["path"]) == (site.id("rover-7"), "direct") and link["round_trip"] > 0


async def test_a_link_leads_to_its_member_even_if_a_nickname_has_that_name(site):
    site.home("desk").add_peer("rover-7", Contact(site.id("rover-8")))
    _, members = await listed(gateway := await site.gateway())
    assert await get(gateway, f"http://{members['rover-7']['host']}/") == (200, b"rover-7")


async def test_targets_follow_grants_and_outlast_a_robot_and_the_nameserver(
    site, gateway, monkeypatch
):
    async def targets(service):
        return json.loads((await page(gateway, f"/targets/{service}"))[1])

    expected = [
        {"targets": [f"metrics.{name}.fleet"], "labels": {"instance": name, "group": "robots"}}
        for name in ("rover-7", "rover-8")
    ]
    assert await targets("metrics") == expected and await targets("secret") == []
    await site.edit("grant", "admins", site.id("rover-8"), ["secret"])
    assert [each["targets"] for each in await targets("secret")] == [["secret.rover-8.fleet"]]
    await site.robots["rover-8"].stop()
    assert await targets("metrics") == expected
    await site.enter(Endpoint(home=site.home("rover-8").path))  # It serves nothing.
    while not (await listed(gateway))[1]["rover-8"]["online"]:
        pass
    assert await targets("metrics") == expected
    await site.servers.aclose()
    monkeypatch.setattr(pages, "ANSWER_TIME", 0.1)
    assert await targets("metrics") == expected
    gateway = await site.gateway()  # Another has only the cache.
    assert await targets("metrics") == expected


async def test_with_no_nameserver_the_page_says_so_and_prometheus_keeps_its_list(site, monkeypatch):
    monkeypatch.setattr(pages, "ANSWER_TIME", 0.1)
    await site.servers.aclose()
    fleet, members = await listed(gateway := await site.gateway())
    assert "no nameserver answers" in fleet["problem"] and members["rover-7"]["online"] is None
    assert (await page(gateway, "/targets/metrics"))[0] == 503


async def test_a_foreign_page_can_neither_read_the_list_nor_frame_it(gateway):
    for host in "evil.example", f"evil.example:{gateway}", "127.0.0.1.evil.example", "a.fleet", "":
        for path in "/", "/members", "/targets/web", "/proxy.pac":
            status, text = await get(gateway, path, host=host)
            assert status == 403 and b"rover" not in text
    async with Connection(gateway) as kept:
        for host in "localhost:1234", "[::1]", "127.0.0.1":
            assert (await kept.get("/members", "Origin: http://evil.example", host=host))[0] == 200
        assert (await kept.get(f"http://localhost:{gateway}/"))[0] == 200
        assert not any(name.startswith(b"access-control") for name in kept.headers)
        assert b"frame-ancestors 'none'" in kept.headers[b"content-security-policy"]
        assert (await kept.get("/", method="POST", host="localhost"))[0] == 405
    assert (await page(gateway, "/../identity"))[0] == 404
