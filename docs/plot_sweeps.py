"""Draws saved sweeps of `baton bench serve` as an SVG: tokens/s per GPU against tokens/s per user."""

import argparse
import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

WIDTH, HEIGHT = 760, 480
LEFT, RIGHT, TOP, BOTTOM = 80, 730, 50, 420
# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]


class Point(NamedTuple):
    streams: int
    per_user: float
    per_gpu: float


class Axis:
    """From 0 at pixel `start` to a round number that is at least `largest` at pixel `end`."""

    def __init__(self, largest: float, start: int, end: int) -> None:
        unit = 10 ** math.floor(math.log10(largest / 8))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 8 >= largest)
        self.ticks: list[float] = [step * i for i in range(math.ceil(largest / step) + 1)]
        self.start, self.end = start, end

    def pixel(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / self.ticks[-1], 1)


def read_sweep(path: Path, gpus: int) -> list[Point]:
    """Runs in which a request failed are left out."""
    runs = json.loads(path.read_text(encoding="utf-8-sig"))["runs"]
    return sorted(
        Point(run["concurrency"], 1000 / run["tpot_ms"]["mean"], run["output_tokens_per_s"] / gpus)
        for run in runs
        if not run["failed"]
    )


def text(x: float, y: float, words: str, anchor: str = "middle", attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" {attributes}>{escape(words)}</text>'


def draw_axes(x: Axis, y: Axis) -> Iterator[str]:
    for tick in x.ticks:
        yield f'<path d="M{x.pixel(tick)} {TOP}V{BOTTOM}" stroke="#ddd"/>'
        yield text(x.pixel(tick), BOTTOM + 18, f"{tick:,g}")
    for tick in y.ticks:
        yield f'<path d="M{LEFT} {y.pixel(tick)}H{RIGHT}" stroke="#ddd"/>'
        yield text(LEFT - 8, y.pixel(tick) + 4, f"{tick:,g}", "end")
    yield text(
        (LEFT + RIGHT) / 2, BOTTOM + 44, "Tokens/s per user, after the first token. Labels count the streams."
    )
    yield text(-(TOP + BOTTOM) / 2, 20, "Output tokens/s per GPU", attributes='transform="rotate(-90)"')


def draw(title: str, curves: dict[str, list[Point]]) -> Iterator[str]:
    points = [point for curve in curves.values() for point in curve]
    x = Axis(max(point.per_user for point in points), LEFT, RIGHT)
    y = Axis(max(point.per_gpu for point in points), BOTTOM, TOP)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="13">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield text(WIDTH / 2, 28, title, attributes='font-size="16"')
    yield from draw_axes(x, y)
    for index, (name, curve) in enumerate(curves.items()):
        colour = COLOURS[index % len(COLOURS)]
        pixels = [(x.pixel(point.per_user), y.pixel(point.per_gpu)) for point in curve]
        line = " ".join(f"{across},{down}" for across, down in pixels)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for point, (across, down) in zip(curve, pixels):
            yield f'<circle cx="{across}" cy="{down}" r="3.5" fill="{colour}"/>'
            yield text(across + 5, down - 5, str(point.streams), "start", f'font-size="10" fill="{colour}"')
        yield text(RIGHT - 10, TOP + 22 + 20 * index, name, "end", f'font-weight="bold" fill="{colour}"')
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", metavar="NAME=FILE", help="a curve's name, and its sweep's JSON")
    parser.add_argument("--title", default="")
    parser.add_argument("--gpus", type=int, default=1, help="how many each server had (default 1)")
    arguments = parser.parse_args()
    if arguments.gpus < 1:
        parser.error("--gpus must be at least 1")
    curves = {}
    for sweep in arguments.sweeps:
        name, _, path = sweep.rpartition("=")
        try:
            curve = read_sweep(Path(path), arguments.gpus)
        except OSError as error:
            parser.error(str(error))
        except (ValueError, KeyError, TypeError):
            parser.error(
                f"{path} is not the JSON of `baton bench serve --sweep` with answers of several tokens"
            )
        if not curve:
            parser.error(f"each run of {path} had failures")
        curves[name or Path(path).stem] = curve
    print(*draw(arguments.title, curves), sep="\n")


if __name__ == "__main__":
    main()
