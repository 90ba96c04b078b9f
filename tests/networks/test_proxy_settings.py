import traceback

import pytest

from mobistream.log import redacted
from mobistream.protocol.addresses import Address
from mobistream.system.proxy import VARIABLES, Proxy, ProxySettings
from tests.loopback import endpoint


@pytest.mark.parametrize(
    ("url", "shown", "user", "password"),
    [
        ("proxy.example:3128", "http://proxy.example:3128", "", ""),
        (" HTTP://Proxy.Example/\r\n", "http://proxy.example:80", "", ""),
        ("socks5h://[2001:db8::1]", "socks5h://[2001:db8::1]:1080", "", ""),
        ("socks://192.0.2.1:9050/", "socks://192.0.2.1:9050", "", ""),
        ("me:Secret@proxy:1", "http://proxy:1", "me", "Secret"),
        ("http://token@proxy:1", "http://proxy:1", "token", ""),
        (
            "http://me@example.org:a/b#c?d@e:f@proxy:1",
            "http://proxy:1",
            "me@example.org",
            "a/b#c?d@e:f",
        ),
        ("socks5://corp%5Cme:100%25%20%@proxy:1", "socks5://proxy:1", "corp\\me", "100% %"),
    ],
)
def test_a_url_is_read_as_people_type_it_and_shown_without_its_login(url, shown, user, password):
    proxy = Proxy.parse(url)
    assert (str(proxy), proxy.user, proxy.password) == (shown, user, password)
    assert repr(proxy) == repr(Proxy.parse(shown))


BAD_URLS = {
    "https://me:secret@proxy": "starts with http:// or socks5://, not https://",
    "socks4://me:secret@proxy": "not socks4://",
    "socks5+tls://me:secret@proxy": r"not socks5\+tls://",
    "http://me:secret": "must end with HOST or HOST:PORT",
    "http://me:secret@": "must end with HOST",
    "http://me:secret@proxy:0": "must end with HOST",
    "http://me:secret@proxy:65536": "up to 65535",
    "http://me:secret@proxy/proxy.pac": "must end with HOST",
    "socks5://me:secreté@proxy": "255 ASCII characters",
    f"socks5://me:{'secret' * 43}@proxy": "255 ASCII characters",
}


@pytest.mark.parametrize("url", BAD_URLS, ids=lambda url: url[:40])
def test_a_bad_url_gets_an_error_that_names_the_cause_and_not_the_password(url):
    with pytest.raises(ValueError, match=BAD_URLS[url]) as caught:
        endpoint(proxy=url)
    assert "secret" not in "".join(traceback.format_exception(caught.value))


def test_the_first_variable_that_is_set_counts():
    variables = {name: f"proxy:{port}" for port, name in enumerate(VARIABLES, 1)}
    for port, name in enumerate(["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"], 1):
        assert ProxySettings.read(None, variables).proxy.address.port == port
        variables[name] = " "
    assert ProxySettings.read(None, variables | {"http_proxy": "proxy"}) == ProxySettings()


def test_a_bad_variable_is_named_once_and_does_not_hide_a_good_one():
    bad = "https://me:secret@proxy"
    variables = {"https_proxy": bad, "HTTPS_PROXY": bad, "all_proxy": "socks5://proxy"}
    settings = ProxySettings.read(None, variables)
    assert str(settings.proxy) == "socks5://proxy:1080"
    assert settings.fault == (
        "https_proxy: a proxy's URL starts with http:// or socks5://, not https://"
    )


def test_a_url_overrides_the_variables_and_an_empty_one_means_no_proxy():
    variables = {"https_proxy": "ftp://bad", "all_proxy": "other"}
    assert ProxySettings.read("given", variables) == ProxySettings(Proxy.parse("given"))
    assert ProxySettings.read("", variables) == ProxySettings()


@pytest.mark.parametrize("name", ["no_proxy", "NO_PROXY"])
@pytest.mark.parametrize(
    ("listed", "direct", "proxied"),
    [
        ("*", ["robot:1", "192.0.2.1:1", "[::1]:1"], []),
        ("example.org", ["example.org:1", "a.example.org.:1"], ["anexample.org:1", "org:1"]),
        (" .A.org , *.b.org. c\r\n", ["a.org:1", "x.a.org:1", "x.b.org:1", "c:1"], ["d.org:1"]),
        ("robot:22,192.0.2.1:22", ["robot:22", "192.0.2.1:22"], ["robot:23", "192.0.2.1:23"]),
        ("2.1,192.0.2.2", ["192.0.2.2:1"], ["192.0.2.1:1", "192.0.2.22:1"]),
        ("10.1.2.3/8,fd00::/8", ["10.0.0.1:1", "[fd00::1]:1"], ["11.0.0.1:1", "[::1]:1", "a:1"]),
        ("::1,[2001:DB8:0::1]:22", ["[::1]:1", "[2001:db8::1]:22"], ["[2001:db8::1]:1"]),
        ("<local>,.,:1,a/b,,robot", ["robot:1"], ["other:1", "192.0.2.1:1"]),
        ("", ["[fe80::1%eth0]:1"], ["robot:1"]),
    ],
)
def test_no_proxy_lists_the_hosts_that_are_only_dialled_directly(name, listed, direct, proxied):
    settings = ProxySettings.read(None, {"https_proxy": "proxy", name: listed})
    chosen = [each for each in direct + proxied if settings.proxy_for(Address.parse(each))]
    assert chosen == proxied


@pytest.mark.parametrize(
    ("argument", "shown"),
    [
        ("http://me:secret@proxy:1", "http://***@proxy:1"),
        ("--proxy=socks5://me:se@c:r\net@proxy", "--proxy=socks5://***@proxy"),
        ("http://me://secret@proxy", "http://***@proxy"),
        ("http://token@proxy", "http://***@proxy"),
        ("me:secret@proxy:1", "me:***@proxy:1"),
        ("http://proxy:1", "http://proxy:1"),
        ("id@[::1]:7401", "id@[::1]:7401"),
    ],
)
def test_a_login_is_masked_in_an_argument(argument, shown):
    assert redacted([argument]) == [shown]
