"""docs/spec/nameserver-protocol.md says what the code does."""

import dataclasses
import re
from pathlib import Path

from nameserver.relay import CODEC

PAGE = Path(__file__).parents[2] / "docs/spec/nameserver-protocol.md"


def test_the_message_tables_match_the_codec():
    rows = re.findall(r"(?m)^\| (\d+) \| `(\w+)` \|(.*?)\|", PAGE.read_text(encoding="utf-8"))
    shown = {int(number): (name, re.findall(r"\w+", fields)) for number, name, fields in rows}
    assert shown == {
        number: (kind.__name__, [field.name for field in dataclasses.fields(kind)])
        for number, kind in CODEC.messages.items()
    }
