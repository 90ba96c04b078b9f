"""Draw demo.svg from a run of `mobistream demo`. Run as `python docs/guides/make_demo_svg.py`."""

import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

COLUMNS = 84

demo = [sys.executable, "-m", "mobistream", "demo"]
colour = {"FORCE_COLOR": "1", "TTY_INTERACTIVE": "0", "TERM": "xterm"}
output = subprocess.check_output(demo, env=colour, text=True)

console = Console(record=True, width=COLUMNS)
console.print(Text.from_ansi(output.rstrip()))
svg = console.export_svg(title="mobistream demo", unique_id="demo")
# rich links to a font and to its own site. The viewer's monospace font will do.
svg = re.sub(r"(?s)@font-face \{.*?\}|<!--.*?-->", "", svg).replace("Fira Code, ", "")
svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
Path(__file__).with_name("demo.svg").write_text(re.sub(r"\s*\n\s*", "\n", svg), encoding="utf-8")
