"""A machine with a second uplink, which may be metered."""

import contextlib
import signal
import sys
import time

import pytest

from tests.needs import slow
from tests.netns.fleet import EXCHANGE_SIZE, UNPRIVILEGED
from tests.netns.namespace import wait_for
from tests.netns.test_roaming import IPV6_ONLY, RATE

RELAYED = {"nat": True}
LIST_UPLINKS = """
from mobistream.system.interfaces import uplinks
print(*sorted({uplink.interface for uplink in uplinks()}))
"""


@pytest.fixture
def with_backup(lab, connect):
    """Gives a pair, and the end of it that has a backup uplink."""

    def with_backup(role, network, **settings):
        names = "client", "server"
        hosts = {name: lab.host(name, backup=name == role, **network) for name in names}
        hosts[role].run("sysctl", "net.ipv4.conf.all.rp_filter=2")  # as systemd sets it
        pair = connect(**hosts, **settings)
        end = getattr(pair, role)
        wait_until_on(end, "eth0")
        return pair, end

    return with_backup


def wait_until_on(end, interface, *, timeout=30):
    def is_on():
        status = end.status
        return (status.state, status.interface) == ("connected", interface)

    wait_for(is_on, f"the {end.host.label} to have a link on {interface}", timeout=timeout)


def wait_until_unused(pair, traffic):
    def is_unused():
        before = traffic()
        pair.exchange()
        return traffic() == before

    wait_for(is_unused, "an exchange that leaves the backup uplink alone")


@pytest.mark.parametrize(
    ("role", "network"), [("client", IPV6_ONLY), ("server", RELAYED)], ids=["IPv6", "relay"]
)
def test_the_backup_is_used_only_while_the_preferred_uplink_is_silent(with_backup, role, network):
    pair, end = with_backup(role, network)
    traffic = end.host.meter("wwan0")
    pair.flow(RATE)
    wait_until_unused(pair, traffic)
    with end.host.black_hole("eth0"):
        pair.exchange()
        assert traffic() > 2 * EXCHANGE_SIZE
    wait_until_on(end, "eth0")
    wait_until_unused(pair, traffic)
    assert min(end.host.segment_sizes()) > 1400  # silence is not taken for a limit on size


def test_a_vpn_is_no_uplink_even_where_sys_is_hidden(lab):
    host = lab.host("host", backup=True)
    host.plug("tun0")
    host.ip("tuntap add tap0 mode tap", "link set tap0 up", "route add default dev tap0 metric 1")
    hidden = "sh", "-c", 'mount -t tmpfs tmpfs /sys && exec "$@"', "sh"
    listed = host.run(*hidden, *UNPRIVILEGED, sys.executable, "-c", LIST_UPLINKS)
    assert listed.split() == ["eth0", "wwan0"]


@slow
def test_a_vpn_that_comes_up_takes_over_from_the_backup_and_is_not_bypassed(with_backup):
    pair, client = with_backup("client", RELAYED)
    pair.flow(RATE)
    with client.host.black_hole("eth0"):
        wait_until_on(client, "wwan0")
        client.host.plug("tun0", **RELAYED)
        wait_until_on(client, "tun0", timeout=10)
    traffic = client.host.meter("wwan0")
    wait_until_unused(pair, traffic)
    before = traffic()
    with client.host.black_hole("tun0"):
        pair.wait_for(state="resuming")
        time.sleep(1)  # in which a backup would have been dialled
        assert client.status.state == "resuming"
    assert traffic() == before


@contextlib.contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("role", "network"), [("server", IPV6_ONLY), ("client", RELAYED)], ids=["IPv6", "relay"]
)
@slow
def test_a_standby_link_takes_over_from_a_silent_link_but_not_a_slow_one(
    lab, with_backup, role, network
):
    pair, end = with_backup(role, network, standby=True)
    [peer] = set(pair.ends) - {end}
    wait_for(lambda: end.status.standby == "wwan0", "the standby link")
    resumes = end.status.resumes
    pair.flow(RATE)
    pair.exchange()
    with paused(peer.process):  # its kernel still acknowledges
        time.sleep(0.3)
    end.host.throttle(2 * RATE, queue=1)
    pair.flow(0)
    pair.exchange()
    assert end.status.resumes == resumes

    # No other link can be made, so the stream goes on over the standby link or not at all.
    lab.router.nft("insert rule inet lab crossing tcp flags syn drop")
    with end.host.black_hole("eth0"):
        pair.exchange()
        assert end.status.interface == "wwan0"
