"""The search in a process of its own, which can have its own copy of the package."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def run_search(*arguments, folder=ROOT):
    """Search the `mobistream` package that is in `folder`."""
    return subprocess.run(
        [sys.executable, "-m", "tests.verify.search", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
