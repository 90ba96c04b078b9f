"""Keeping secrets out of a command line that is shown."""

import re
from collections.abc import Iterable

# A token is read with any punctuation or white space in it, even in its prefix.
_TOKEN = re.compile(r"(?ais)(m\W*o\W*b\W*i\W*(?:\d\W*)+_).*")


def redacted(arguments: Iterable[str]) -> list[str]:
    """Mask each URL's login, of which even the user may be a secret, and each fleet's token."""
    masked = (re.sub(r"(?s)^([^:]*:(?://)?).*@", r"\1***@", each) for each in arguments)
    return [_TOKEN.sub(r"\1***", each) for each in masked]


def without_tokens(message: str) -> str:
    """An error may repeat an argument, and a token may have been pasted in its place."""
    return re.sub(r"(?i)(mobi\d+_)[a-z2-7]{20,}", r"\1***", message)
