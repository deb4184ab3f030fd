"""The demo command: the Wine data, fitted as ``mercer fit`` fits any table."""

import sys
from argparse import Namespace
from pathlib import Path

from matplotlib.figure import Figure
from sklearn.datasets import load_wine

from mercer.cli.output import print_result, save_figure
from mercer.cli.report import plot_components
from mercer.cli.summary import format_summary, summarize_model
from mercer.tables import Reading, TableModel


def run_demo(options: Namespace) -> None:
    """Print the cross-validated accuracy, and plot the first two kernel principal components."""
    table, y = load_wine(return_X_y=True, as_frame=True)
    table["cultivar"] = [f"cultivar {code + 1}" for code in y]
    path = options.output or Path("wine.png")
    model = TableModel("cultivar", verbose=sys.stderr.isatty()).fit(table)
    figure = Figure(figsize=(7, 5), layout="constrained")
    ax = figure.subplots()
    plot_components(model, table, Reading(), ax)
    ax.set_title("Wine: the first two kernel principal components")
    save_figure(figure, path)
    summary = summarize_model(model)
    heading = "Wine (Forina et al.): a learned kernel, scored by 5-fold cross-validation"
    lines = [heading, "", *format_summary(summary), "", f"Kernel PCA picture: {path}"]
    print_result(summary, lines, options)
