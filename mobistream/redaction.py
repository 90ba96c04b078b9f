"""Keeping secrets out of a command line that is shown."""

import re
from collections.abc import Iterable


def redacted(arguments: Iterable[str]) -> list[str]:
    """Mask each URL's login, of which even the user may be a secret, and each fleet's token."""
    masked = (re.sub(r"(?s)^([^:]*:(?://)?).*@", r"\1***@", each) for each in arguments)
    return [re.sub(r"(?is)(mobi\d+_).*", r"\1***", each) for each in masked]
