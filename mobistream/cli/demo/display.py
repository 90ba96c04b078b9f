"""The demo's output: a line for each event and, on a terminal, live progress beneath them."""

import errno
import itertools
import os
from collections.abc import Mapping

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TaskID,
    TextColumn,
    TransferSpeedColumn,
)
from rich.table import Column
from rich.text import Text

from mobistream.cli.demo.peer import Recovery, Sums


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Fail as any write would. rich's own raises `SystemExit`, which skips tasks' cleanup."""
        self.quiet = True
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


class Display:
    """Owns the terminal: a progress bar for each peer, and the lines above them."""

    def __init__(self) -> None:
        self._console = _Console()
        self._bars = Progress(
            TextColumn("[bold]{task.description:6}[/] at [cyan]{task.fields[address]:17}[/] has"),
            BarColumn(bar_width=None),
            DownloadColumn(table_column=Column(no_wrap=True)),
            TransferSpeedColumn(table_column=Column(no_wrap=True)),
            console=self._console,
            speed_estimate_period=2,
            expand=True,
        )
        # The last line is empty, so that an echoed ^C can't wrap and shift the rest.
        self._live = Live(
            Group("", self._bars, ""), console=self._console, refresh_per_second=12, transient=True
        )
        self._rows: dict[str, TaskID] = {}

    def begin(self, what: str, size: int) -> None:
        self._print((f"Sending {what} ({decimal(size)}) both ways while the peers move", "bold"))
        self._print()

    def started(self, name: str, pid: int, address: str) -> None:
        self._print(f"{name:10} is process {pid}, at ", (address, "cyan"))

    def connected(self, addresses: Mapping[str, str], size: int) -> None:
        self._print()
        for name, address in addresses.items():
            self._rows[name] = self._bars.add_task(name, total=size, address=address)
        if self._console.is_interactive:
            self._live.start()

    def progress(self, received: Mapping[str, int]) -> None:
        for name, row in self._rows.items():
            self._bars.update(row, completed=received[name])

    def moved(self, number: int, addresses: Mapping[str, str], resume: Recovery) -> None:
        together = len(addresses) > 1
        if together:
            who = "both move at once", "bold magenta"
        else:
            who = f"{min(addresses)} moves", "bold"
        self._print(f"move {number:<3} ", who, ", to ", (" and ".join(addresses.values()), "cyan"))
        self._print(
            " " * 9,
            ("resumed", "green"),
            f" at {decimal(resume.delivered)} from checkpoint {resume.checkpoint}, ",
            (f"stall {resume.stall * 1000:.1f} ms", "yellow"),
            ", via the nameserver" if together else "",
        )
        for name, address in addresses.items():
            self._bars.update(self._rows[name], address=address)

    def finish(self, sums: Mapping[str, Sums], match: bool, moves: int, seconds: float) -> None:
        self.close()
        self._print()
        for sender, receiver in itertools.permutations(sums):
            sent, received = sums[sender].sent, sums[receiver].received
            style = "green" if sent == received else "red"
            self._print(f"{sender + ' sent':16}", (sent, style))
            self._print(f"{receiver + ' received':16}", (received, style))
        self._print()
        verdict = ("match", "bold green") if match else ("DIFFER", "bold red")
        self._print("The SHA-256 sums ", verdict, f", after {moves} moves in {seconds:.1f} s.")

    def close(self) -> None:
        """Give the terminal its cursor back."""
        self._live.stop()

    def _print(self, *parts: str | tuple[str, str]) -> None:
        self._console.print(Text.assemble(*parts), soft_wrap=True)
