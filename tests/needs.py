"""What some tests need of the machine. A user without it sees a skip, and CI a failure."""

import os
import shutil

import pytest

IN_CI = bool(os.environ.get("CI"))
slow = pytest.mark.skipif(not IN_CI, reason="slow: set CI=1 to run it")


def require(condition, reason):
    if not condition:
        (pytest.fail if IN_CI else pytest.skip)(reason)


def program(name, package):
    """The path of a program, which may be one of root's."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    require(path, f"needs {name}, from the package {package}")
    return path
