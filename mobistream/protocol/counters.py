"""Modular counters (rule 10).

On the wire, checkpoint ids are modulo 3 and positions modulo `wrap`. Inside an end, positions are
true counts from the start of the stream. The two meet here: no buffer spans `wrap` positions, so
within a known range a position from the wire has only one meaning.
"""

from mobistream.protocol.codec import ProtocolError

IDS = 3
MIN_WRAP = 3
MAX_WRAP = 1 << 32


def next_id(checkpoint_id: int) -> int:
    return (checkpoint_id + 1) % IDS


def largest_window(wrap: int) -> int:
    """Rule 10: `wrap` exceeds each buffer, plus one position for end of file."""
    return wrap - 2


def unwrap(position: int, wrap: int, lowest: int, highest: int) -> int:
    """The true count from `lowest` to `highest` that `position` stands for."""
    count = lowest + (position - lowest) % wrap
    if position >= wrap or count > highest:
        raise ProtocolError(
            f"impossible position {position}: expected {lowest} to {highest}, modulo {wrap}"
        )
    return count
