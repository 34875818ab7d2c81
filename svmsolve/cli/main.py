"""The commands and their arguments. Each imports its implementation lazily, so that --help is fast."""

from typing import Any

import click

from svmsolve import __version__
from svmsolve.cli import options
from svmsolve.cli.console import CommandGroup, print_stderr
from svmsolve.cli.options import Options

parse_floats = options.make_list_parser(float)


@click.group(
    cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="svmsolve")
def main() -> None:
    """Support vector machines that prove their accuracy with a duality gap.

    DATA is LIBSVM text, CSV, TSV, ARFF or Parquet, optionally compressed; - reads standard input. Results go
    to standard output and messages to standard error. The exit code is 1 for invalid input, 2 for a usage
    error, and 3 if a solve did not converge.

    \b
      svmsolve train flowers.csv --label species -o flowers.model
      svmsolve evaluate flowers.model test.csv
      svmsolve predict flowers.model new.csv
      svmsolve train houses.csv --task regression --label price
    """


@main.command()
@click.argument("data")
@options.task_option
@options.training_options
@click.option("--folds", type=click.IntRange(2), metavar="K", help="Also report cross-validated metrics.")
@options.seed_option
@options.data_options
@options.hyperparameter_options
@options.add_solve_options()
@options.solver_option
@options.backend_option
@click.option("--scheduler", metavar="ADDRESS", help="The Dask scheduler for a Parquet directory.")
@options.json_option
def train(data: str, folds: int | None, seed: int | None, scheduler: str | None, **arguments: Any) -> int:
    """Fit a model and print its certificate.

    DATA may have any number of classes. A directory of Parquet files is solved out of core on Dask.
    """
    if seed is not None and folds is None:
        raise click.UsageError("--seed shuffles the folds, and has no effect without --folds")
    from svmsolve.cli.commands.train import run_train

    return run_train(data, folds, seed or 0, scheduler, Options.from_arguments(arguments))


@main.command()
@click.argument("model")
@click.argument("data")
@click.option("--label", metavar="COLUMN", help="The target column.  [default: as in training]")
@options.dialect_options
@options.hardware_options
@options.json_option
def evaluate(model: str, data: str, **arguments: Any) -> None:
    """Compare MODEL with a baseline on the labeled rows of DATA.

    For classification, print the accuracy, the confusion matrix, and per-class precision, recall and AUC. For
    regression, print RMSE, MAE and R2. For a one-class model, count the outliers per label.

    MODEL may also be a LIBSVM or LIBLINEAR model file.
    """
    from svmsolve.cli.commands.evaluate import run_evaluate

    run_evaluate(model, data, **arguments)


@main.command()
@click.argument("model")
@click.option(
    "--top",
    type=click.IntRange(0),
    metavar="N",
    help="The number of weights to list per score.  [default: one screen; 1,000 in JSON]",
)
@click.option(
    "--class", "classes", metavar="LABEL", multiple=True, help="Multiclass: show this class. Repeatable."
)
@options.json_option
def show(model: str, **arguments: Any) -> None:
    """Print MODEL's problem, certificate, preprocessing and weights.

    MODEL may also be a LIBSVM or LIBLINEAR model file.
    """
    from svmsolve.cli.commands.show import run_show

    run_show(model, **arguments)


@main.command()
@click.argument("model")
@click.argument("data")
@click.option("-o", "--output", metavar="FILE", help="Write to a file; as CSV if it is named *.csv.")
@click.option("--scores", is_flag=True, help="Write CSV with each row's line, prediction and scores.")
@click.option("--probability", is_flag=True, help="Write CSV with each row's line, label and probabilities.")
@click.option(
    "--keep", metavar="COLUMN", multiple=True, help="Write CSV with this column, such as an ID. Repeatable."
)
@options.dialect_options
@options.hardware_options
@options.json_option
def predict(model: str, data: str, output: str | None, **arguments: Any) -> None:
    """Print a prediction for each row of DATA.

    A prediction is a label, a regression value, or 1 for an inlier and -1 for an outlier. The outlier count,
    or the accuracy or error if DATA has labels, goes to standard error.

    MODEL may also be a LIBSVM or LIBLINEAR model file.
    """
    from svmsolve.cli.commands.predict import run_predict

    run_predict(model, data, output, **arguments)


@main.command()
@click.argument("data")
@click.option("--model", metavar="MODEL", help="Use a saved model instead of fitting one.")
@options.task_option
@click.option("-o", "--output", metavar="CSV", help="Write every row's score, slack, coefficient and zone.")
@click.option("--plot", metavar="FILE", help="Plot the zones, as .png, .svg or .pdf.")
@click.option("--worst", type=click.IntRange(0), default=10, metavar="N", help="Rows to list.  [default: 10]")
@options.positive_option
@options.multiclass_option
@options.data_options
@options.hyperparameter_options
@options.add_solve_options()
@options.solver_option
@options.backend_option
@options.json_option
def zones(data: str, model: str | None, plot: str | None, worst: int, **arguments: Any) -> int:
    """Count the rows in each zone, and list those with the largest slack.

    A row is outside the margin, on it, inside it, or misclassified; for multiclass, by its minimum margin. In
    regression it is in the tube, on its edge, above or below. For a one-class model it is an inlier, on the
    boundary, or an outlier.

    MODEL may also be a LIBSVM or LIBLINEAR model file.
    """
    if model is not None:
        options.reject_fit_options(arguments)
    from svmsolve.cli.commands.zones import run_zones

    return run_zones(data, model, plot, worst, Options.from_arguments(arguments))


@main.command()
@click.argument("data")
@options.task_option
@click.option(
    "--solvers", type=options.make_list_parser(str), metavar="NAME,...", help="[default: all applicable]"
)
@click.option(
    "--smooth-powers", type=parse_floats, metavar="P,...", help="Also solve the smooth hinge at each power."
)
@options.positive_option
@options.data_options
@options.hyperparameter_options
@options.add_solve_options()
@options.backend_option
@options.json_option
def compare(data: str, **arguments: Any) -> int:
    """Run several solvers on one problem, and check that they agree.

    Classification requires two classes or --positive. --max-iter and --time-limit apply per solver.
    """
    from svmsolve.cli.commands.compare import run_compare

    return run_compare(data, Options.from_arguments(arguments))


@main.command()
@click.argument("data")
@options.task_option
@options.training_options
@click.option(
    "-C", "--Cs", "--C", "Cs", type=parse_floats, metavar="C,...", help="[default: 0.01 to 1000 x train's C]"
)
@click.option(
    "--epsilons",
    "--epsilon",
    type=parse_floats,
    metavar="EPSILON,...",
    help="For regression.  [default: 0, 0.1 and 0.3 of the targets' spread]",
)
@click.option(
    "--nus", "--nu", type=parse_floats, metavar="NU,...", help="Replaces -C, or --epsilons in regression."
)
@click.option(
    "--gammas",
    "--gamma",
    type=options.make_list_parser(options.parse_gamma),
    metavar="GAMMA,...",
    help="[default: four values around scale]",
)
@click.option("--folds", type=click.IntRange(2), default=5, metavar="N", help="[default: 5]")
@options.seed_option
@click.option(
    "--scoring", metavar="NAME", help="A scikit-learn scorer.  [default: accuracy; r2 for regression]"
)
@click.option(
    "--positive", metavar="LABEL", help="Score this class against the rest.  [default: the second of two]"
)
@options.data_options
@options.add_solve_options(default_kernel="rbf")
@options.solver_option
@options.json_option
def tune(data: str, folds: int, seed: int | None, scoring: str | None, **arguments: Any) -> int:
    """Select C, gamma, and epsilon or nu by cross-validation, and refit on all rows."""
    if arguments["task"] == "one_class":
        raise click.UsageError(
            "tune does not support --task one_class, which has no labels to score; use train, with --nu as "
            "the expected fraction of outliers and --test FILE to count those detected"
        )
    validated_options = Options.from_arguments(arguments, default_kernel="rbf")
    from svmsolve.cli.commands.tune import run_tune

    return run_tune(data, folds, seed or 0, scoring, validated_options)


@main.command()
@click.argument("model")
@click.option(
    "-o", "--output", metavar="FILE", help="Write to a file; for libsvm, any scaling to FILE.range."
)
@click.option(
    "--format", type=click.Choice(["libsvm", "liblinear", "onnx"]), default="libsvm", show_default=True
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float64"]),
    help="Of ONNX inputs and scores.  [default: float32]",
)
@click.option("--number-labels", is_flag=True, help="Write the classes as 0, 1, 2 and so on.")
@options.json_option
def export(model: str, output: str | None, **arguments: Any) -> None:
    """Write MODEL in LIBSVM's or LIBLINEAR's model format, or as ONNX."""
    from svmsolve.cli.commands.export import run_export

    run_export(model, output, **arguments)


@main.command()
def precompile() -> None:
    """Compile the solvers for this processor, on all cores.

    This is needed only where the install has no machine code that fits: on a processor other than x86-64 with
    AVX2, or in an editable install.
    """
    from svmsolve.compute.precompile import precompile_solvers

    loop_count = precompile_solvers()
    print_stderr(f"Compiled {loop_count:,} loops." if loop_count else "Every loop is compiled already.")
