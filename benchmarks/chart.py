"""The speeds as a bar chart, in SVG."""

import statistics
from html import escape

from benchmarks.report import Result

COLOURS = ("#9aa0a6", "#e8710a", "#188038", "#a142f4")
OURS = "#26619c"
LEFT, WIDTH, BAR, GAP, TOP = 130, 460, 13, 12, 56


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def render(results: list[Result], setting: str) -> str:
    """Return a group of bars for each workload: each backend's speed over the first peer's."""
    subject, *peers = max((list(result.runs) for result in results), key=len)
    colours = {**dict(zip(peers, COLOURS, strict=False)), subject: OURS}
    base = next(iter(colours))
    speeds = {
        result.name: {name: statistics.median(result.ratios(name, base)) for name in colours if name in result.runs}
        for result in results
    }
    scale = WIDTH / max(speed for group in speeds.values() for speed in group.values())
    shapes = [_text(10, 18, f"Speed over {base}. {setting}")]
    for index, (name, colour) in enumerate(colours.items()):
        shapes += [_bar(LEFT + 110 * index, 30, BAR, colour), _text(LEFT + 110 * index + 18, 40, name)]
    y = TOP
    for workload, group in speeds.items():
        shapes.append(_text(LEFT - 8, y + BAR * len(group) / 2 + 3, workload, "end"))
        for name, speed in group.items():
            shapes += [
                _bar(LEFT, y, speed * scale, colours[name]),
                _text(LEFT + speed * scale + 4, y + 10, f"{speed:.2f}"),
            ]
            y += BAR
        y += GAP
    size = f'width="{LEFT + WIDTH + 50}" height="{y}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([header, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
