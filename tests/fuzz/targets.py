"""Every parser that we wrote. Hypothesis and atheris both run each entry."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mobistream.discovery.messages import AS_ENDPOINT
from mobistream.protocol.frames import SESSION
from tests.fuzz import fleet, flows, frames, gateway, lan, line, mux, proxy_protocol, session, text


class Target(NamedTuple):
    check: Callable[[bytes], object]  # raises only if the parser is at fault
    seeds: list[bytes]


def encoded(codec, conversations):
    return [codec.encode([codec.hello, *each]) for each in conversations]


TARGETS = {
    "frames": Target(partial(frames.check_frames, SESSION), encoded(SESSION, frames.CONVERSATIONS)),
    "session": Target(session.check_session, encoded(SESSION, frames.CONVERSATIONS)),
    "mux": Target(mux.check_mux, [mux.encode(each) for each in mux.CONVERSATIONS]),
    "flows": Target(flows.check_flows, encoded(SESSION, flows.CONVERSATIONS)),
    "nameserver": Target(
        partial(frames.check_frames, AS_ENDPOINT),
        encoded(AS_ENDPOINT, ([message] for message in frames.MESSAGES)),
    ),
    "lan": Target(lan.check_packet, lan.SEEDS),
    "gateway": Target(gateway.check_gateway, gateway.SEEDS),
    "line": Target(line.check_line, line.SEEDS),
    "proxy": Target(proxy_protocol.check_header, proxy_protocol.SEEDS),
    "entry": Target(fleet.check_entry, fleet.ENTRIES),
    "token": Target(fleet.check_token, fleet.TOKENS),
    "roster": Target(fleet.check_file, fleet.FILES),
    "names": Target(text.check_names, [name.encode() for name in text.NAMES]),
    "proxy-url": Target(text.check_proxy_url, [url.encode() for url in text.PROXY_URLS]),
    "no-proxy": Target(text.check_no_proxy, [listed.encode() for listed in text.NO_PROXIES]),
    "config": Target(text.check_config, [config.encode() for config in text.CONFIGS]),
    "allow": Target(text.check_allow_file, [file.encode() for file in text.ALLOW_FILES]),
}
