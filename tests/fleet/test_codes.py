"""A joining device acts on a refusal's code, whatever its words."""

import asyncio
import dataclasses

import pytest

from nameserver.fleets import KeptFleet

pytestmark = pytest.mark.virtual


@pytest.fixture
def refuse_with(monkeypatch):
    """Change those fields of each refusal."""
    append = KeptFleet.append

    def change(**fields):
        async def changed(*arguments):
            answer = await append(*arguments)
            return dataclasses.replace(answer, **fields) if answer.refusal else answer

        monkeypatch.setattr(KeptFleet, "append", changed)

    return change


async def test_a_name_in_use_is_known_in_other_words(site, refuse_with):
    refuse_with(refusal="non")
    member = await site.join("spare", await site.invite("robots"), "rover", rename=True)
    assert member.name.startswith("rover-")


async def test_a_member_is_known_in_other_words(site, refuse_with):
    refuse_with(refusal="non")
    assert (await site.join("rover", await site.invite("ops"))).group == "robots"


async def test_an_unknown_invitation_is_waited_for_in_other_words(site, refuse_with):
    token = await site.invite("robots")
    await site.start_nameserver(keep=-1)
    refuse_with(refusal="non")
    joining = asyncio.create_task(site.join("spare", token, wait=True))
    await asyncio.sleep(10)
    await site.start("desk")  # which gives the roster back
    assert (await joining).name == "spare"


async def test_an_unknown_code_is_a_plain_refusal(site, refuse_with):
    refuse_with(code="from-a-later-release")
    with pytest.raises(ValueError, match=r"^cannot join: that name is in use$"):
        await site.join("spare", await site.invite("robots"), "rover")


async def test_renaming_works_with_a_nameserver_that_sends_no_codes(site, refuse_with):
    refuse_with(code="")
    member = await site.join("spare", await site.invite("robots"), "rover", rename=True)
    assert member.name.startswith("rover-")


async def test_the_words_are_those_that_released_devices_compare(site, refuse_with):
    refuse_with(code="")
    with pytest.raises(ValueError, match=r"^cannot join: that id is a member already$"):
        await site.join("rover", await site.invite("ops"))
    token = await site.invite("robots")
    await site.start_nameserver(keep=-1)
    with pytest.raises(ValueError, match=r"^cannot join: the invitation is unknown$"):
        await site.join("spare", token)
