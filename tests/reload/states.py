"""A saved state as the bytes that pass between two programs."""

import io

from mobistream.saved import SavedState


def encode(saved):
    return b"".join(saved.pieces())


def decode(data):
    return SavedState.read(io.BytesIO(data))


def handed_over(saved):
    return decode(encode(saved))
