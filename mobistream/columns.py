"""Text in columns, for every command that prints a table."""

from collections.abc import Collection, Iterable, Sequence
from math import inf

SHORTEST_CELL = 8


def table(
    rows: Iterable[Sequence[str]],
    *,
    right: Collection[int] = (),
    width: float = inf,
    shorten: Collection[int] = (),
) -> list[str]:
    """Give a line for each row. The columns that are numbered in `right` are aligned to the right.

    To fit in `width`, the gaps narrow, and then the columns in `shorten` do.
    """
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    gaps = len(widths) - 1
    while shorten and sum(widths) + gaps > width:
        widest = max(shorten, key=widths.__getitem__)
        if widths[widest] <= SHORTEST_CELL:
            break
        widths[widest] -= 1
    gap = "  " if sum(widths) + 2 * gaps <= width else " "

    def cell(column: int, text: str) -> str:
        align = str.rjust if column in right else str.ljust
        return align(clip(text, widths[column]), widths[column])

    return [gap.join(cell(*each) for each in enumerate(row)).rstrip() for row in rows]


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}~"
