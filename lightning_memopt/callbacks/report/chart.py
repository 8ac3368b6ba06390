"""Draws memory over a step as a stacked chart. The areas are SVG and stretch; the HTML labels keep their size."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import groupby

from lightning_memopt.callbacks.report.timeline import Point, highest_of
from lightning_memopt.device.footprint import size

KINDS = (
    "weights",
    "optimizer",
    "gradients",
    "activations",
    "other",
)  # from the bottom, so each rests on a steadier one

_EXTENT = 1000  # of both axes, in SVG units
_COLUMNS = 400
_MOST_TICKS = 6


def chart(points: Sequence[Point], levels: Mapping[str, int]) -> str:
    """Returns the chart as HTML. `levels` are drawn as lines, each with its name as its class."""
    seconds = points[-1].seconds
    highest = highest_of(points)
    top = 1.12 * max(highest.memory.total, *levels.values(), 1)

    def x(point: Point) -> float:
        return round(_EXTENT * point.seconds / seconds, 1)

    def y(count: float) -> float:
        return round(_EXTENT * (1 - count / top), 1)

    shapes, labels = [], []
    for count, text in _ticks(top):
        shapes.append(f'<path class="grid" d="M0 {y(count)}H{_EXTENT}"/>')
        labels.append(f'<span class="tick" style="top:{y(count) / 10:.2f}%">{text}</span>')
    outline = list(_thinned(points))
    for depth in range(len(KINDS), 0, -1):  # each area covers the foot of the one before, so no seam shows
        heights = (sum(getattr(point.memory, kind) for kind in KINDS[:depth]) for point in outline)
        path = "".join(f"L{x(point)} {y(height)}" for point, height in zip(outline, heights, strict=True))
        shapes.append(f'<path class="area {KINDS[depth - 1]}" d="M0 {_EXTENT}{path}V{_EXTENT}Z"/>')
    shapes += [f'<path class="level {name}" d="M0 {y(count)}H{_EXTENT}"/>' for name, count in levels.items()]
    for _, group in groupby(outline, lambda point: point.place):
        stretch = list(group)
        worst = highest_of(stretch)
        tip = escape(f"In {worst.place}: {size(worst.memory.total)}\n{worst.memory}")
        box = f'x="{x(stretch[0])}" width="{x(stretch[-1]) - x(stretch[0]):.1f}" height="{_EXTENT}"'
        shapes.append(f"<rect {box}><title>{tip}</title></rect>")

    side = "start" if x(highest) < 120 else "end" if x(highest) > _EXTENT - 120 else "middle"
    where = f"left:{x(highest) / 10:.2f}%;top:{y(highest.memory.total) / 10:.2f}%"
    labels.append(f'<span class="summit {side}" style="{where}"><b>{size(highest.memory.total)}</b></span>')
    description = escape(f"Memory over one step. It is highest in {highest.place}: {highest.memory}.")
    return (
        f'<div class="plot"><svg viewBox="0 0 {_EXTENT} {_EXTENT}" preserveAspectRatio="none" role="img" '
        f'aria-label="{description}">{"".join(shapes)}</svg>{"".join(labels)}</div>'
        f'<div class="phases">{"".join(_phases(points))}</div>'
    )


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s"
    return f"{1000 * seconds:.3g} ms"


def _phases(points: Sequence[Point]) -> Iterator[str]:
    for phase, group in groupby(points, lambda point: point.phase):
        stretch = list(group)
        seconds = stretch[-1].seconds - stretch[0].seconds
        text = f"{phase} {duration(seconds)}"
        width = f"width:{seconds / points[-1].seconds:.2%}"
        yield f'<span style="{width}" title="{text}"><b>{phase}</b><i>{duration(seconds)}</i></span>'


def _thinned(points: Sequence[Point]) -> Iterator[Point]:
    """Yields the ends of each stretch and the highest point of each column, so that no spike is lost."""
    for _, group in groupby(points, lambda point: (point.place, int(_COLUMNS * point.seconds / points[-1].seconds))):
        column = list(group)
        yield from dict.fromkeys([column[0], max(column, key=lambda point: point.memory.total), column[-1]])


def _ticks(top: float) -> Iterator[tuple[float, str]]:
    unit, name = (2**30, "GiB") if top >= 1.5 * 2**30 else (2**20, "MiB")
    steps = (digit * 10.0**power for power in range(-3, 6) for digit in (1, 2, 2.5, 5))
    step = next(step for step in steps if top / unit / step <= _MOST_TICKS)
    for index in range(int(top / unit / step) + 1):
        yield index * step * unit, f"{index * step:,g} {name}" if index else "0"
