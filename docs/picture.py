"""Draws docs/report.svg, the README's picture, from a real run: python docs/picture.py"""

import os
import re
import subprocess
import sys
from io import StringIO
from pathlib import Path

from rich.console import Console
from rich.text import Text

COLUMNS = 100
ARGUMENTS = ["grad", "matmul_exp"]

command = [Path(sys.executable).with_name("shardlab"), *ARGUMENTS]
environment = os.environ | {"COLUMNS": str(COLUMNS), "FORCE_COLOR": "1", "TERM": "xterm-256color"}
report = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
console = Console(record=True, width=COLUMNS, file=StringIO())
console.print(Text.from_ansi(report.rstrip()))
picture = console.export_svg(title=" ".join(["shardlab", *ARGUMENTS]))
# An image in a README cannot fetch fonts.
picture = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.S).replace("Fira Code", "DejaVu Sans Mono")
picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
Path(__file__).with_name("report.svg").write_text(picture, encoding="utf-8")
