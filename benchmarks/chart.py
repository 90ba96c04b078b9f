"""Draw performance.svg from the tables in docs/reference/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs/reference/performance.md"
OURS, SLOWER, OTHERS = "#2a7ab0", "#c9772b", "#9a9a9a"


def table(heading):
    """The heading row, then the other rows, of the first table under a heading."""
    text = PAGE.read_text(encoding="utf-8").partition(f" {heading}\n")[2]
    lines = re.search(r"(?m)(^\|.*\n)+", text)[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return head, rows


def number(cell):
    return float(re.search(r"[\d.]+", cell)[0])


def draw_speed(axes):
    for title, _, against, ratio, *_ in table("Speed")[1]:
        is_time = title.endswith(("(µs)", "(ms)"))
        speed = number(ratio) ** (-1 if is_time else 1)  # so that faster is always further right
        work, peer = re.sub(r"`| \(.*", "", title), against.rpartition(" ")[0]
        axes.barh(f"{work} / {peer}", speed - 1, left=1, color=OURS if speed >= 1 else SLOWER)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], map(str, ticks))
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_title("Times as fast as its peer")


def draw_recovery(axes):
    head, rows = table("Recovery")
    for mover, round_trip, *cells in rows:
        for stack, cell in zip(head[2:], cells, strict=True):
            if round_trip == "40 ms" and stack != "TCP":
                took = 0 if cell == "lost" else number(cell)
                colour = OURS if stack == "mobistream" else OTHERS
                bar = axes.barh(f"{mover}: {stack}", took, color=colour)
                axes.bar_label(bar, [cell.split()[0]], padding=3)
    axes.margins(x=0.15)
    axes.set_title("Milliseconds to recover, at a 40 ms round trip")


def main():
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "axes.titlesize": 10})
    figure, panels = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
    for draw, axes in zip((draw_speed, draw_recovery), panels, strict=True):
        draw(axes)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
