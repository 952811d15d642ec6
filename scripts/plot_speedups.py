"""Draws the speed-ups of the contest and wide suites as one SVG figure. Needs the `report` extra.

    python scripts/plot_speedups.py RESULTS.json... --out docs/speedups.svg

The files come from `eigh-tune bench --json`, for any cards and tiers. Only sound rows of the tuned plan count, and a
case that is in several files is taken from the last. The geometric mean of every suite is printed, drawn or not, so
the parts of a run that went on with `--skip` add up.
"""

import argparse
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eigh_autotune.benchmark.run import Results, Row
from eigh_autotune.cli import output, page

PANELS = {"contest": ("full", "fast"), "wide": ("full",)}  # Each suite's tiers.
BLUE, VERMILION, GREEN, PURPLE = (page.PALETTE[index] for index in (3, 5, 4, 2))
CARD_STYLES = ((BLUE, "o"), (VERMILION, "s"), (GREEN, "D"), (PURPLE, "^"))
WIDTH, ROW_INCHES, PANEL_INCHES = 8.0, 0.23, 0.8  # The last is what a panel needs beside its rows.
SPREAD = 0.36  # Rows between the cards of one case, whose marks would otherwise hide each other.
# Text stays text, which keeps the file small; a fixed salt makes the same figures give the same bytes.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "speedups", "font.size": 9}


class Series(NamedTuple):
    suite: str
    card: str
    tier: str


Speedups = dict[Series, dict[str, float]]  # By case.


def gather(results: list[Results]) -> Speedups:
    speedups: Speedups = {}
    for each in results:
        card = each.device.name.removeprefix("NVIDIA ")
        for row in each.rows:
            if row.speedup and not row.fault and not row.requested:
                speedups.setdefault(Series(row.suite, card, each.accuracy), {})[label(row)] = row.speedup
    return {series: speedups[series] for series in sorted(speedups, key=lambda each: (*each[:2], each.tier != "full"))}


def label(row: Row) -> str:
    """The shape, and whatever differs from Gaussian float32 with vectors."""
    details = (output.variant(row.dtype, row.vectors), row.family)
    return " ".join([row.shape, *(each for each in details if each not in ("float32", "dense(0)"))])


def draw(speedups: Speedups) -> Figure:
    """A panel for each suite, a row for each case, a colour and shape for each card; the fast tier is hollow."""
    cases = {
        suite: list(dict.fromkeys(case for series in speedups if series.suite == suite for case in speedups[series]))
        for suite in dict.fromkeys(series.suite for series in speedups)
    }
    heights = [len(each) for each in cases.values()]
    figure = Figure(figsize=(WIDTH, ROW_INCHES * sum(heights) + PANEL_INCHES * len(heights)), layout="constrained")
    panels = dict(zip(cases, figure.subplots(len(cases), squeeze=False, height_ratios=heights).flat, strict=True))
    cards = sorted({series.card for series in speedups})
    styles = dict(zip(cards, cycle(CARD_STYLES)))
    for series, measured in speedups.items():
        colour, marker = styles[series.card]
        shift = SPREAD * (cards.index(series.card) - (len(cards) - 1) / 2)
        panels[series.suite].scatter(
            list(measured.values()),
            [cases[series.suite].index(case) + shift for case in measured],
            s=16 if series.tier == "full" else 46,
            marker=marker,
            facecolors=colour if series.tier == "full" else "none",
            edgecolors=colour,
            linewidths=0.9,
            label=f"{series.card}, {series.tier}: {output.figure(geometric_mean(measured.values()), 'x')}",
        )
    every = [speedup for measured in speedups.values() for speedup in measured.values()]
    for suite, axes in panels.items():
        finish(axes, suite, cases[suite], every)
    figure.supxlabel("Speed-up over the fastest library routine", fontsize="medium")
    return figure


def finish(axes: Axes, suite: str, cases: list[str], every: list[float]) -> None:
    """All panels get the same scale, which spans `every` speed-up."""
    axes.axvline(1, color=page.PARITY, linewidth=1)
    axes.set(xscale="log", xlim=page.speedup_limits(every), ylim=(len(cases) - 0.4, -0.6))
    page.mark_speedups(axes.xaxis)
    page.tidy(axes)
    axes.set_yticks(range(len(cases)), cases)
    axes.set_title(f"{suite.capitalize()} suite", loc="left", fontweight="bold")
    axes.legend(title="Geometric mean", alignment="left", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path, help="files written by eigh-tune bench --json")
    parser.add_argument("--out", type=Path, required=True, help="the SVG file to write")
    options = parser.parse_args(arguments)
    results = []
    for path in options.results:
        try:
            results.append(Results.model_validate_json(path.read_text("utf-8-sig")))
        except OSError as error:
            parser.error(f"cannot read {path}: {error.strerror}")
        except ValueError:
            parser.error(f"{path} was not written by eigh-tune bench --json")

    speedups = gather(results)
    for series, measured in speedups.items():
        mean, lowest = (output.figure(summary(measured.values()), "x") for summary in (geometric_mean, min))
        print(f"{', '.join(series)}: {mean} geometric mean over {output.count(len(measured), 'case')}, lowest {lowest}")
    drawn = {series: each for series, each in speedups.items() if series.tier in PANELS.get(series.suite, ())}
    if not drawn:
        parser.error(f"nothing to draw: the files hold no tuned results of the {' or '.join(PANELS)} suite")
    with matplotlib.style.context(["default", STYLE]):
        options.out.parent.mkdir(parents=True, exist_ok=True)
        draw(drawn).savefig(options.out, format="svg", facecolor="white", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
