"""Every parser that we wrote. Hypothesis and atheris both run each entry."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mobistream.discovery.messages import AS_ENDPOINT
from mobistream.protocol.frames import STREAM
from tests.fuzz import frames, line, text


class Target(NamedTuple):
    check: Callable[[bytes], None]  # raises only if the parser is at fault
    seeds: list[bytes]


def encoded(codec, conversations):
    return [codec.encode([codec.hello, *each]) for each in conversations]


TARGETS = {
    "frames": Target(partial(frames.check_frames, STREAM), encoded(STREAM, frames.CONVERSATIONS)),
    "session": Target(frames.check_session, encoded(STREAM, frames.CONVERSATIONS)),
    "nameserver": Target(
        partial(frames.check_frames, AS_ENDPOINT),
        encoded(AS_ENDPOINT, ([message] for message in frames.MESSAGES)),
    ),
    "line": Target(line.check_line, line.SEEDS),
    "names": Target(text.check_names, [name.encode() for name in text.NAMES]),
    "config": Target(text.check_config, [config.encode() for config in text.CONFIGS]),
    "allow": Target(text.check_allow_file, [file.encode() for file in text.ALLOW_FILES]),
}
