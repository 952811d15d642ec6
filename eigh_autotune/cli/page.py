"""The report's plots, and what fills `page.html`."""

import base64
import io
import statistics
from collections.abc import Sequence
from importlib import resources
from itertools import cycle, groupby

import jinja2
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from eigh_autotune.cli import output
from eigh_autotune.plans.format import Plan
from eigh_autotune.plans.store import Stored
from eigh_autotune.solvers import BY_NAME

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#999999", "#e69f00", "#cc79a7", "#0072b2", "#009e73", "#d55e00", "#56b4e9", "#f0e442")
COLOURS = dict(zip(BY_NAME, cycle(PALETTE)))
MARKERS = dict(zip(BY_NAME, cycle("sv^oDPX*")))
PARITY = "#555555"  # The line at a speed-up of 1.


def render(stored: Sequence[Stored]) -> str:
    """The page for plans that are sorted by device and kind."""
    sections = []
    for (device, kind), group in groupby(stored, lambda each: (each.plan.key.device, output.kind(each.plan.key))):
        members = list(group)
        plans = [each.plan for each in members]
        speedups = [plan.speedup for plan in plans if plan.speedup]
        sections.append(
            {
                "title": f"{device}: {kind}",
                "members": members,
                "mean": statistics.geometric_mean(speedups) if speedups else None,
                "plots": _plots(plans),
            }
        )
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        sections=sections, colours=COLOURS, figure=output.figure, count=output.count, shape=output.shape
    )


def tidy(axes: Axes) -> None:
    """Leaves two spines, the major ticks, and a faint grid behind the marks."""
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)


def speedup_limits(speedups: Sequence[float]) -> tuple[float, float]:
    """The ends of a logarithmic axis that shows all of these, and 1."""
    return min([1.0, *speedups]) / 1.5, max([1.5, *speedups]) * 1.5


def mark_speedups(axis: Axis) -> None:
    """Ticks at 1x, 2x, 5x, 10x and so on."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))


def _plots(plans: list[Plan]) -> str:
    """Both plots as one SVG image, in base64."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    winners, gains = figure.subplots(1, 2)
    _draw_winners(winners, plans)
    _draw_speedups(gains, [plan for plan in plans if plan.speedup])
    sizes = [plan.key.n for plan in plans]
    for axes in (winners, gains):
        axes.set_xscale("log", base=2)
        axes.set_xlim(min(sizes) / 2, max(sizes) * 2)
        axes.set_xlabel("n")
        axes.xaxis.set_major_formatter(FuncFormatter(_whole))
        tidy(axes)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def _whole(value: float, _: int) -> str:
    return f"{value:.0f}" if value >= 1 else ""


def _draw_winners(axes: Axes, plans: list[Plan]) -> None:
    for name in BY_NAME:
        if won := [plan for plan in plans if plan.solver == name]:
            sizes, batches = [plan.key.n for plan in won], [plan.batch for plan in won]
            axes.scatter(sizes, batches, s=55, color=COLOURS[name], marker=MARKERS[name], label=name)
    batches = [plan.batch for plan in plans]
    axes.set(title="Winning solver", ylabel="batch", yscale="log", ylim=(min(batches) / 4, max(batches) * 4))
    axes.yaxis.set_major_formatter(FuncFormatter(_whole))
    axes.legend(
        loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=4, frameon=False, columnspacing=0.8, handletextpad=0
    )


def _draw_speedups(axes: Axes, plans: list[Plan]) -> None:
    speedups, batches = [plan.speedup or 1.0 for plan in plans], [plan.batch for plan in plans]
    axes.axhline(1, color=PARITY, linewidth=1)
    axes.set(title="Speed-up over the best library routine", yscale="log", ylim=speedup_limits(speedups))
    mark_speedups(axes.yaxis)
    if plans:
        dots = axes.scatter(
            [plan.key.n for plan in plans], speedups, s=45, c=batches, norm=LogNorm(1, max(10, *batches))
        )
        axes.figure.colorbar(dots, label="batch", format="{x:,.0f}").minorticks_off()
