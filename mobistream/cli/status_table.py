"""The answers of endpoints, laid out for people. Usual values fit in 80 columns."""

import os
from collections.abc import Collection, Iterator

from mobistream.entries import Fault
from mobistream.ids import short
from mobistream.links.control import Message
from mobistream.protocol.codec import printable

HEADINGS = "STREAM", "PEER", "SERVICE", "STATE", "PATH", "RTT", "SENT", "RECV", "UNACK", "RES"
FIRST_NUMBER = HEADINGS.index("RTT")
NAMES = HEADINGS.index("PEER"), HEADINGS.index("SERVICE")  # which give way in a narrow terminal
SHORTEST_ID, SHORTEST_NAME = 6, 8


def lines_of(endpoints: Collection[Message], faults: Collection[Fault], columns: int) -> list[str]:
    digits = _digits_to_tell_apart({s["id"] for each in endpoints for s in each["streams"]})
    lines: list[str] = []
    for endpoint in endpoints:
        lines += ["", _clip(_process(endpoint), columns), *_about(endpoint)]
        if endpoint["streams"]:
            lines += _table([_row(stream, digits) for stream in endpoint["streams"]], columns)
            lines += _problems(endpoint["streams"])
    lines = lines[1:] or ["No endpoint is running."]
    if faults:
        lines += ["", "Ignored, and granting nothing:", *(f"  {fault}" for fault in faults)]
    return [printable(line, len(line)) for line in lines]


def _process(endpoint: Message) -> str:
    program, *arguments = endpoint["command"] or [""]
    folder, name = os.path.split(program)
    name = os.path.basename(folder) if name == "__main__.py" else name
    return " ".join([f"pid {endpoint['pid']}:", name, *arguments])


def _about(endpoint: Message) -> Iterator[str]:
    if not endpoint["answering"]:
        yield f"  not answering: {endpoint['problem']}"
        return
    yield f"  id {endpoint['id']}"
    if endpoint["services"]:
        where = f" at {endpoint['addresses'][0]}" if endpoint["addresses"] else ""
        yield f"  serves {', '.join(endpoint['services'])}{where}"
    for each in endpoint["nameservers"]:
        state = "attached" if each["attached"] else f"not attached: {each['problem']}"
        yield f"  nameserver {each['address']} {state}"
    if not endpoint["streams"]:
        yield "  no streams"


def _row(stream: Message, digits: int) -> tuple[str, ...]:
    return (
        stream["id"][:digits],
        _peer(stream),
        stream["service"],
        stream["state"],
        stream["path"] or "-",
        _duration(stream["round_trip"]) if stream["state"] == "connected" else "-",
        *(_size(stream[field]) for field in ("sent", "received", "unacked")),
        str(stream["resumes"]),
    )


def _problems(streams: list[Message]) -> list[str]:
    """Once for each peer, as its streams usually share their trouble."""
    troubled = (stream for stream in streams if stream["problem"])
    return list(dict.fromkeys(f"  {_peer(stream)}: {stream['problem']}" for stream in troubled))


def _table(rows: list[tuple[str, ...]], columns: int) -> Iterator[str]:
    rows = [HEADINGS, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    while 1 + sum(widths) + len(widths) > columns:
        widest = max(NAMES, key=widths.__getitem__)
        if widths[widest] <= SHORTEST_NAME:
            break
        widths[widest] -= 1
    gap = "  " if sum(widths) + 2 * len(widths) <= columns else " "
    for row in rows:
        yield "  " + gap.join(
            _clip(cell, width).ljust(width) if number < FIRST_NUMBER else cell.rjust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        )


def _digits_to_tell_apart(ids: set[str]) -> int:
    digits = SHORTEST_ID
    while len({id[:digits] for id in ids}) < len(ids):
        digits += 1
    return digits


def _peer(stream: Message) -> str:
    return str(stream["nickname"] or short(stream["peer"]))


def _clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}~"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds >= 1 else f"{_few_digits(seconds * 1000)}ms"


def _size(count: int) -> str:
    power = next(power for power in range(7) if count < 999.5 * 1000**power)
    return f"{_few_digits(count / 1000**power)}{'kMGTPE'[power - 1]}" if power else str(count)


def _few_digits(number: float) -> str:
    return f"{number:.1f}" if number < 9.95 else f"{number:.0f}"
