"""Draws the `speed` section of `run.py --json` as an SVG bar chart."""

import argparse
import json
from html import escape
from pathlib import Path

COLOURS = ["#0969da", "#afb8c1", "#e8a04c", "#6fb58a", "#b48ad6"]
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 760, 150, 60, 84, 13, 14


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str, label: str) -> str:
    box = f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR - 2}" fill="{colour}"/>'
    return box + text(x + length + 5, y + BAR - 3, label, 'font-size="11"')


def draw(report: dict) -> str:
    machine, rows = report["machine"], report["speed"]["rows"]
    peers = [key for key in rows[0] if key.endswith("_s") and key != "shardlab_s"]
    colours = dict(zip(["shardlab_s", *peers], COLOURS, strict=False))
    unit = (WIDTH - LEFT - RIGHT) / max(1, *(row["speedup_ratio"] for row in rows))
    group = len(colours) * BAR + GAP
    height = TOP + len(rows) * group
    hardware = report["speed"]["summary"].get("gpu") or f"{machine['cores']} cores of {machine['processor']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(16, 24, "Forward + backward: speed relative to the fastest peer", 'font-weight="bold"'),
        text(16, 42, f"Longer is faster. Measured on {hardware}."),
        f'<path d="M{LEFT + unit:.1f} {TOP - 6}V{height - 8}" stroke="#d0d7de"/>',
    ]
    for index, (key, colour) in enumerate(colours.items()):
        parts.append(bar(LEFT + 110 * index, 56, BAR - 2, colour, key.removesuffix("_s")))
    for place, row in enumerate(sorted(rows, key=lambda row: -row["speedup_ratio"])):
        top, fastest = TOP + place * group, min(row[peer] for peer in peers)
        parts.append(text(LEFT - 10, top + (group - GAP) / 2 + 3, row["spec"], 'text-anchor="end"'))
        for index, (key, colour) in enumerate(colours.items()):
            speed = fastest / row[key]
            parts.append(bar(LEFT, top + index * BAR, speed * unit, colour, f"{speed:.2f}x"))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.json.read_bytes())
    if "speed" not in report:
        parser.error(f"{arguments.json} holds no speed section")
    arguments.svg.write_text(draw(report), encoding="utf-8")


if __name__ == "__main__":
    main()
