"""The argument parser: the subcommands and their options."""

import argparse
import ast
from pathlib import Path

from mercer.version import __version__

#: Written out, so that --help need not import the estimators.
_MODEL_HELP = (
    "auto (the default: autoclassifier or autoregressor); svc, nusvc, lssvc, lpsvc, logistic, "
    "fisher, rvc, mklclassifier, gpclassifier; ridge, ridgecv, svr, nusvr, lssvr, lpsvr, huber, "
    "quantile, rvr, spline, mklregressor; gp, for either task"
)


def _parse_parameter(text: str) -> tuple[str, object]:
    """Parse the argument `text` of --set. A value that is no Python literal is a string."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, float(value) if value == "inf" else ast.literal_eval(value)
    except ValueError, SyntaxError, TypeError:
        return name, value


def _parse_fraction(text: str) -> float:
    """Parse `text`, such as "0.9" or "90%", as a number strictly between 0 and 1."""
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = 0.0
    if not 0 < fraction < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a fraction between 0 and 1, such as 0.9 or 90%"
        )
    return fraction


def _parse_column_type(text: str) -> tuple[str, str]:
    """Parse the argument `text` of --kind into a column name and a type."""
    name, equals, column_type = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not COL=KIND")
    return name, column_type


def _add_reading_options(command: argparse.ArgumentParser) -> None:
    """Add DATA, and the options that say how to read it, to the parser `command`."""
    command.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="CSV, TSV or aligned text, xlsx, xls, ods, Parquet (a file or a directory), "
        "JSON Lines, ARFF, FASTA or LIBSVM text; it may be compressed",
    )
    group = command.add_argument_group("reading (inferred from the file unless given)")
    group.add_argument("--separator", metavar="CHAR", help="between fields; or 'tab' or 'space'")
    group.add_argument("--decimal", choices=".,", metavar="MARK", help="the decimal mark: . or ,")
    group.add_argument(
        "--header", type=int, metavar="LINE", help="the line with the column names, or 0 for none"
    )
    group.add_argument(
        "--data-start", type=int, metavar="LINE", help="the first line of data, below a long header"
    )
    group.add_argument(
        "--sheet", metavar="NAME", help="the sheet of a workbook, or the file in a zip archive"
    )
    group.add_argument(
        "--encoding",
        default="utf-8-sig",
        metavar="NAME",
        help="such as cp1252; the default is UTF-8",
    )
    group.add_argument(
        "--dayfirst",
        action=argparse.BooleanOptionalAction,
        help="whether 01/02/2024 is in February",
    )
    group.add_argument(
        "--yearfirst",
        action=argparse.BooleanOptionalAction,
        help="whether 24/07/20 is in 2024",
    )
    group.add_argument(
        "--missing",
        action="append",
        default=[],
        metavar="VALUE",
        help="a value that marks missing data, such as -999",
    )


def _add_columns_option(command: argparse.ArgumentParser, flag: str, help: str) -> None:
    """Add the repeatable option `flag`, which takes column names, to the parser `command`."""
    command.add_argument(flag, action="extend", nargs="+", default=[], metavar="COL", help=help)


def _add_model_options(command: argparse.ArgumentParser) -> None:
    """Add the options for the features, the kernel and the parameters to the parser `command`."""
    _add_columns_option(command, "--ignore", "columns to leave out")
    command.add_argument(
        "--kind",
        action="append",
        type=_parse_column_type,
        default=[],
        metavar="COL=KIND",
        help="read a column as a number, date, time, category, sequence, text, vector or ID",
    )
    _add_columns_option(command, "--categorical", "short for --kind COL=category")
    command.add_argument(
        "--kernel", help="a fixed kernel: rbf, linear, poly, laplacian, matern, anova, ..."
    )
    command.add_argument(
        "--set",
        action="append",
        type=_parse_parameter,
        default=[],
        metavar="NAME=VALUE",
        help="fix a parameter, such as C=10 or gamma=0.5",
    )


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. The command NAME is run by ``run_NAME`` in ``options.module``."""
    parser = argparse.ArgumentParser(prog="mercer", description="Kernel methods on your tables.")
    parser.add_argument("--version", action="version", version=f"mercer {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, module: str, help: str, output_help: str | None = None
    ) -> argparse.ArgumentParser:
        """Add the subcommand `name`, which `module` runs. With `output_help`, it has --output."""
        command = commands.add_parser(name, help=help, description=help)
        command.set_defaults(module=module)
        command.add_argument("--json", action="store_true", help="print the results as JSON")
        if output_help:
            command.add_argument("-o", "--output", type=Path, metavar="FILE", help=output_help)
        return command

    table_help = "a .csv or .tsv file; the default is standard output"
    fit = add_command(
        "fit", "supervised", "tune, score and save a model of one column", "the model file"
    )
    fit.add_argument(
        "--target", metavar="COL", help="the column to predict; LIBSVM text needs none"
    )
    fit.add_argument(
        "--task", choices=["classification", "regression"], help="the default follows the target"
    )
    fit.add_argument("--group", metavar="COL", help="score on subjects that the fit has not seen")
    fit.add_argument("--time", metavar="COL", help="score on rows that come after the fitted ones")
    fit.add_argument("--model", metavar="NAME", help=_MODEL_HELP)
    fit.add_argument(
        "--report", type=Path, metavar="FILE.html", help="write a page that explains the fit"
    )
    fit.add_argument(
        "--time-budget", type=float, metavar="SECONDS", help="a limit on the tuning or the learning"
    )

    predict = add_command("predict", "supervised", "predict each row of a table", table_help)
    predict.add_argument("source", type=Path, metavar="MODEL", help="a file from 'mercer fit'")
    predict.add_argument(
        "--probabilities", action="store_true", help="add each class's probability"
    )
    predict.add_argument(
        "--interval",
        type=_parse_fraction,
        nargs="?",
        const=0.9,
        metavar="SHARE",
        help="add bounds that cover this fraction of the targets (default 0.9)",
    )
    predict.add_argument(
        "--deviations", action="store_true", help="add the standard deviation, for a gp or a spline"
    )
    predict.add_argument(
        "--skip-column-checks",
        action="store_true",
        help="predict even if a column is wholly empty, or has only unseen levels",
    )

    embed = add_command("embed", "unsupervised", "embed the rows in a few dimensions", table_help)
    embed.add_argument(
        "--method",
        choices=["pca", "cca", "fisher", "eigenmaps"],
        default="pca",
        help="the default is pca",
    )
    embed.add_argument("--components", type=int, default=2, metavar="N", help="the default is 2")
    embed.add_argument("--target", metavar="COL", help="classes, for fisher and for the colors")
    embed.add_argument("--names", metavar="COL", help="text to write beside each point")
    _add_columns_option(embed, "--second", "for cca, the columns of the second view")

    outliers = add_command("outliers", "unsupervised", "score how unusual each row is", table_help)
    outliers.add_argument(
        "--share",
        type=float,
        default=0.05,
        help="the maximum fraction of the rows to flag (default 0.05)",
    )

    smooth = add_command(
        "smooth", "unsupervised", "fit a smoothing spline to two columns", table_help
    )
    smooth.add_argument("-x", "--x", required=True, metavar="COL")
    smooth.add_argument("-y", "--y", "--target", required=True, metavar="COL")
    smooth.add_argument("--df", type=float, help="degrees of freedom; the default is by GCV")
    smooth.add_argument("--lam", type=float, help="the penalty, in place of --df")

    add_command("inspect", "supervised", "describe a model file").add_argument(
        "source", type=Path, metavar="MODEL"
    )
    export = add_command("export", "supervised", "write a model as an ONNX or a LIBSVM file")
    export.add_argument("source", type=Path, metavar="MODEL")
    export.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="an .onnx or a .model file"
    )
    add_command("demo", "demo", "fit and draw the Wine data", "the picture (default wine.png)")
    for command in (fit, embed, outliers):
        _add_model_options(command)
    for command in (predict, embed, outliers, smooth):
        _add_columns_option(command, "--keep", "columns to copy to the output, such as an ID")
    for command in (fit, predict, embed, outliers):
        command.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    for command in (fit, predict):
        command.add_argument(
            "--scheduler",
            metavar="ADDRESS",
            help="run on this Dask cluster, from a Parquet directory",
        )
    for command in (embed, smooth):
        command.add_argument("--picture", type=Path, metavar="FILE.png", help="PNG, SVG or PDF")
    for command in (fit, predict, embed, outliers, smooth):
        _add_reading_options(command)
    return parser
