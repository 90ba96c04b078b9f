"""`mobistream demo`"""

import contextlib
import stat
from pathlib import Path

import click

from mobistream.cli.demo.display import Display
from mobistream.cli.demo.scenario import run_demo
from mobistream.process import run

EXAMPLES = """\b
Examples:
  mobistream demo                         with generated data
  mobistream demo --seconds 0 disk.img    with your file, at full speed
"""


@click.command("demo", epilog=EXAMPLES)
@click.argument("file", type=click.Path(path_type=Path, readable=False), required=False)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=10,
    show_default=True,
    metavar="N",
    help="Slow the transfer down to last this long.",
)
def command(file: Path | None, seconds: float) -> None:
    """Watch a file cross between two peers that keep moving.

    A nameserver and two peers run as processes on loopback, without your config. They send FILE
    both ways while one, the other, then both at once change address. The exit status is 0 if the
    SHA-256 sums match.
    """
    if file:
        _check(file)
    with contextlib.closing(Display()) as display:
        match = run(run_demo(file, seconds, display))
    raise SystemExit(0 if match else 1)


def _check(file: Path) -> None:
    if not stat.S_ISREG(file.stat().st_mode):  # both peers read it, so a pipe won't do
        raise ValueError(f"{file}: {'Is a directory' if file.is_dir() else 'Not a regular file'}")
    file.open("rb").close()
