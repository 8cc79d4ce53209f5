"""Turns the output of `speed.py steady` or general.py into Markdown tables, and into a plot.

usage: python speed.py steady | tee steady.txt; python chart.py steady.txt [plot.svg]
"""

import math
import re
import sys
from collections import defaultdict
from pathlib import Path

from speed import OURS, speedups

TOOLS = {  # title and colour
    "graphtap": ("graphtap, frozen", "#0b5fd0"),
    "unfrozen": ("graphtap", "#7db3f5"),
    "eager": ("eager", None),
    "jit": ("jit.trace", "#b9b9b9"),
    "inductor": ("Inductor", "#e08a1e"),
    "onnxruntime": ("ONNX Runtime", "#5a9e6f"),
}
LEFT, WIDTH, TOP, BAR, GAP = 130, 560, 50, 9, 12


def read(text):
    """rows[workload][figure][tool]"""
    rows = defaultdict(dict)
    for name, figure, rest in re.findall(r"^(\w+) +(ms|warm_seconds) +(.*)$", text, re.MULTILINE):
        rows[name][figure] = {
            tool: float(value) for tool, value in re.findall(r"(\w+) (\S+)", rest)
        }
    return rows


def digits(value):
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def table(rows, figure, tools, peers):
    """The last column compares graphtap's two ways with the fastest of `peers`."""
    tools = [tool for tool in tools if any(tool in row[figure] for row in rows.values())]
    ours = [tool for tool in tools if tool in OURS]
    rows = {
        name: {
            figure: {t: v for t, v in row[figure].items() if t in (*ours, *peers)},
            "all": row[figure],
        }
        for name, row in rows.items()
    }

    def gains(some):
        return ", ".join(
            f"{speedups(some, figure, tool).get('best', math.nan):.2f}" for tool in ours
        )

    against = TOOLS[peers[0]][0] if len(peers) == 1 else "fastest peer"
    lines = [
        ["workload", *(TOOLS[tool][0] for tool in tools), f"{against} over ours"],
        ["---", *["--:"] * (len(tools) + 1)],
    ]
    for name, row in rows.items():
        lines.append(
            [
                name,
                *(digits(row["all"][t]) if t in row["all"] else "failed" for t in tools),
                gains({name: row}),
            ]
        )
    lines.append(["geometric mean", *[""] * len(tools), f"**{gains(rows)}**"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(rows):
    """Bars of speed over eager's, on a scale of logarithms."""
    tools = [
        tool
        for tool, (_, colour) in TOOLS.items()
        if colour and any(tool in row["ms"] for row in rows.values())
    ]
    gains = {
        name: {tool: row["ms"]["eager"] / ms for tool, ms in row["ms"].items() if tool in tools}
        for name, row in rows.items()
    }
    powers = [math.log2(gain) for row in gains.values() for gain in row.values()]
    low, high, pitch = (
        math.floor(min(0, *powers)),
        math.ceil(max(1, *powers)),
        len(tools) * BAR + GAP,
    )
    bottom = TOP + len(rows) * pitch

    def x(gain):
        return round(LEFT + (math.log2(gain) - low) / (high - low) * WIDTH, 1)

    def text(left, top, words, anchor="start", size=12):
        return (
            f'<text x="{left}" y="{top}" text-anchor="{anchor}" font-size="{size}">{words}</text>'
        )

    parts = ['<rect width="100%" height="100%" fill="#fff"/>']
    for index, tool in enumerate(tools):
        title, colour = TOOLS[tool]
        left = LEFT + 120 * index
        parts += [
            f'<rect x="{left}" y="14" width="10" height="10" fill="{colour}"/>',
            text(left + 14, 23, title),
        ]
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(
            f'<path d="M{x(tick)} {TOP - GAP}V{bottom}" '
            f'stroke="{"#222" if tick == 1 else "#e4e4e4"}"/>'
        )
        parts.append(text(x(tick), bottom + 14, f"{tick:g}", "middle"))
    for index, (name, row) in enumerate(gains.items()):
        top = TOP + index * pitch
        parts.append(text(LEFT - 8, top + (pitch - GAP) // 2 + 4, name, "end"))
        for tool, gain in row.items():
            y, (start, end) = top + tools.index(tool) * BAR, sorted((x(1), x(gain)))
            parts.append(
                f'<path d="M{start} {y}H{end}v{BAR - 1}H{start}z" fill="{TOOLS[tool][1]}"/>'
            )
            parts.append(text(end + 4, y + BAR - 1, f"{gain:.1f}", size=9))
    parts.append(text(LEFT + WIDTH // 2, bottom + 32, "times as fast as eager", "middle"))
    size = f'width="{LEFT + WIDTH + 40}" height="{bottom + 42}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or not (rows := read(Path(sys.argv[1]).read_text())):
        sys.exit(__doc__)
    print(table(rows, "ms", TOOLS, [tool for tool in TOOLS if tool not in OURS]))
    if all("warm_seconds" in row for row in rows.values()):
        print(
            "\n"
            + table(rows, "warm_seconds", [tool for tool in TOOLS if tool != "eager"], ["inductor"])
        )
    if len(sys.argv) == 3:
        Path(sys.argv[2]).write_text(plot(rows))
