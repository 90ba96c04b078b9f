import pytest

from mobistream.protocol.addresses import MAX_CANDIDATES, Address, AddressUpdate, candidates

REMOTE, LOOPBACK = Address("198.51.100.7", 50000), Address("127.0.0.1", 50000)


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("192.0.2.1:80", "192.0.2.1", 80),
        (" Robot.Example.:80\r\n", "robot.example.", 80),
        ("192.168.001.000", "192.168.1.0", 7401),
        ("10.0.0.010.example", "10.0.0.010.example", 7401),
        ("web.1", "web.1", 7401),
        ("robot", "robot", 7401),
        (":0", "", 0),
        ("[2001:DB8::1]:80", "2001:db8::1", 80),
        ("[::1]", "::1", 7401),
        ("2001:db8::1", "2001:db8::1", 7401),
        ("[FE80::1%enP2s0]:80", "fe80::1%enP2s0", 80),
    ],
)
def test_an_address_reads_as_people_type_it(text, host, port):
    address = Address.parse(text, default_port=7401)
    assert address == Address(host, port) == Address.parse(str(address))


@pytest.mark.parametrize(
    ("text", "host"), [(" 7402 ", "127.0.0.1"), (":7402", "127.0.0.1"), ("[::]:7402", "::")]
)
def test_a_local_address_may_be_only_a_port(text, host):
    assert Address.parse_local(text, default_host="127.0.0.1") == Address(host, 7402)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("robot", "lacks a port"),
        ("robot:", "is no address"),
        ("robot:-1", "is no address"),
        ("robot:ssh", "is no address"),
        ("tcp://robot:80", "is no address"),
        ("[robot]:80", "is no address"),
        ("fe80::1%eth0:7401", "is no address"),
        ("robot:65536", "above 65535"),
        ("a..b:80", "is no host name"),
        ("a" * 64 + ":80", "is no host name"),
    ],
)
def test_a_bad_address_names_its_fault(text, cause):
    with pytest.raises(ValueError, match=cause):
        Address.parse(text)


@pytest.mark.parametrize(
    "host",
    [
        *("127.000.000.010", "0177.0.0.1", "127.0.0.09", "0x7f.0.0.1", "0X7F000001", "127.1"),
        *("127.0.1", "2130706433", "7401", "0", "127.0.0.1.", "127.0.0.256", "1.2.3.4.5"),
        "127.0.0.\uff10\uff11\uff10",
    ],
    ids=ascii,
)
def test_numbers_that_a_resolver_would_read_in_its_own_way_are_refused(host):
    with pytest.raises(ValueError, match="is no IPv4 address"):
        Address.parse(host, 7401)


@pytest.mark.parametrize(
    "host",
    [
        *("169.254.0.1", "::ffff:169.254.0.1", "fe80::1", "2001:db8::1%eth0"),
        *("224.0.0.1", "ff02::1", "255.255.255.255", "0.0.0.0", "::", "::ffff:0.0.0.0"),
        *("localhost", "127.1", ""),
    ],
)
def test_some_hosts_are_dialled_on_nobodys_word(host):
    assert candidates([Address(host, 80)], LOOPBACK) == ()


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "::ffff:127.0.0.1"])
def test_loopback_is_taken_only_from_loopback(host):
    told = [Address(host, 80)]
    assert candidates(told, REMOTE) == candidates(told, None) == ()
    assert len(candidates(told, LOOPBACK)) == 1


def test_candidates_are_distinct_diallable_and_few():
    good = [Address(f"10.0.0.{n}", 80) for n in range(1, 20)]
    told = [Address("10.0.0.1", 0), Address("::ffff:10.0.0.1", 80), *good]
    assert candidates(told, REMOTE) == tuple(good[:MAX_CANDIDATES])


def test_the_ip_that_a_peer_is_seen_at_comes_first_with_its_listening_port():
    private = Address("10.0.0.1", 7401)
    seen = Address(REMOTE.host, 7401)
    assert AddressUpdate(0, (private,), 7401).seen_from(REMOTE) == (seen, private)
    assert AddressUpdate(0, (private,), 7401).seen_from(None) == (private,)
    assert AddressUpdate(0, (), None).seen_from(REMOTE) == ()
