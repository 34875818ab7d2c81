"""`svmsolve compare`."""

import click

import svmsolve
from svmsolve.cli.console import EXIT_NOT_CONVERGED
from svmsolve.cli.fit import build_single_problem
from svmsolve.cli.inputs import load_training_data
from svmsolve.cli.options import Options
from svmsolve.cli.reports import describe_kept_features, print_json, summarize_kept_features
from svmsolve.errors import InputError
from svmsolve.io.messages import format_names
from svmsolve.io.model_file.saved_model import SavedModel


def run_compare(data_path: str, options: Options) -> int:
    data = load_training_data(data_path, options)
    class_names = data.preprocessing.class_names
    if len(class_names) > 2 and options.positive is None:
        raise InputError(
            f"compare requires two classes, and {data_path} has {format_names(class_names)}; "
            "pass --positive LABEL to fit one class against the rest"
        )
    y, kwargs = build_single_problem(data, options)
    comparison = svmsolve.compare(data.X, y, **kwargs)
    if not comparison.solutions:
        solver, reason = next(iter(comparison.failures.items()))
        raise InputError(f"no solver succeeded; {solver} failed: {reason}")
    first_solution = next(iter(comparison.solutions.values()))
    saved = SavedModel(first_solution.model, (first_solution,), data.preprocessing)
    if options.as_json:
        fields = {"agree": comparison.agree, "solvers": comparison.records(), "failures": comparison.failures}
        print_json(fields | summarize_kept_features(saved))
    else:
        click.echo("\n".join([repr(comparison), *describe_kept_features(saved)]))
    converged = all(solution.converged for solution in comparison.solutions.values())
    return 0 if converged and comparison.agree else EXIT_NOT_CONVERGED
