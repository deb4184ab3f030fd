"""Formatting of the results as Markdown and as a chart."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.sections import Comparison, Section

TABLE_HEADER = "| Input | Ratio | Mercer | Others | Two threads over one |\n|" + " --- |" * 5
SUMMARY_HEADER = "| Work | Peer | Mean | Least | Note |\n|" + " --- |" * 5
type Results = dict[Section, list[Comparison]]
_N_LOWEST_SHOWN = 12


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 1.5 else 2}f}×"


def _get_ratios(rows: list[Comparison]) -> list[float]:
    return [row.ratio for row in rows if row.ratio]


def format_row(row: Comparison) -> str:
    """Format the comparison `row` as a row of the results table."""
    ratio = ("> " * row.is_lower_bound + _format_ratio(row.ratio)) if row.ratio else ""
    scaling = f"{row.scaling:.2f}" if row.scaling else ""
    return f"| {row.title} | {ratio} | {row.mercer_summary} | {row.peer_summary} | {scaling} |"


def format_section_row(section: Section, rows: list[Comparison]) -> str:
    """Format the table row that summarizes `section`, whose results are `rows`."""
    ratios = _get_ratios(rows)
    mean = ""
    notes = []
    if ratios and section.has_peers:
        bound = "> " * any(row.is_lower_bound for row in rows)
        mean = f"**{bound}{_format_ratio(statistics.geometric_mean(ratios))}**"
        notes.append(f"least {_format_ratio(min(ratios))}")
    notes += [f"floor {section.target_ratio:.3g}×"] if section.target_ratio else []
    notes += [f"the weakest of {len(rows)} inputs"] if section.max_ratio < math.inf else []
    return f"| **{section.title}** | {mean} | {', '.join(notes)} | | |"


def _select_lowest_ratios(rows: list[Comparison]) -> list[Comparison]:
    return sorted((row for row in rows if row.ratio), key=lambda row: row.ratio)[:_N_LOWEST_SHOWN]


def format_summary_row(task: str, peer: str, ratios: Sequence[float], note: str = "") -> str:
    """Format a row of the summary table, with the mean and the minimum of the speed `ratios`."""
    mean, minimum = (
        _format_ratio(statistic(ratios)) for statistic in (statistics.geometric_mean, min)
    )
    return f"| {task} | {peer} | {mean} | {minimum} | {note} |"


def generate_page_lines(results: Results) -> Iterator[str]:
    """Yield the lines of the results page: the lowest ratios, and then the full table."""
    yield "## The weakest ratios to a peer\n"
    for row in _select_lowest_ratios(
        [row for peer_section, rows in results.items() if peer_section.has_peers for row in rows]
    ):
        yield f"- {_format_ratio(row.ratio)}: {row.title}"
    yield f"\n## Speed\n\n{TABLE_HEADER}"
    for section, rows in results.items():
        yield format_section_row(section, rows)
        yield from map(
            format_row, rows if section.max_ratio == math.inf else _select_lowest_ratios(rows)
        )


def draw_chart(results: Results, path: Path) -> None:
    """Save to `path` a chart with a line for each section and a dot for each input."""
    from matplotlib.figure import Figure

    plotted = {
        s: _get_ratios(rows) for s, rows in results.items() if s.has_peers and _get_ratios(rows)
    }
    figure = Figure((9, 1.2 + 0.3 * len(plotted)), layout="constrained")
    ax = figure.subplots()
    y_positions = np.arange(len(plotted))
    dot_positions = np.repeat(y_positions, [len(ratios) for ratios in plotted.values()])
    ax.plot(
        np.concatenate(list(plotted.values())),
        dot_positions,
        "o",
        ms=4,
        alpha=0.4,
        label="an input",
    )
    means = [statistics.geometric_mean(ratios) for ratios in plotted.values()]
    ax.plot(means, y_positions, "D", color="black", ms=5, label="geometric mean")
    ax.plot(
        [s.target_ratio or np.nan for s in plotted],
        y_positions,
        "|",
        color="C3",
        ms=14,
        mew=2,
        label="floor",
    )
    ax.axvline(1, color="gray", linewidth=1)
    ax.set(
        xscale="log", xlabel="times faster than the fastest peer", ylim=(len(plotted) - 0.4, -0.6)
    )
    ax.set_yticks(y_positions, [section.title.replace("`", "") for section in plotted])
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.grid(alpha=0.25)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
