"""`svmsolve train`, on a file or on a directory of Parquet files."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from svmsolve.cli.console import EXIT_NOT_CONVERGED, print_stderr, set_stage
from svmsolve.cli.fit import build_solve_kwargs, fit_model, to_saved_model
from svmsolve.cli.folds import run_cross_validation
from svmsolve.cli.inputs import load_test_data, load_training_data
from svmsolve.cli.metrics.report import build_training_reports
from svmsolve.cli.options import Options
from svmsolve.cli.reports import save_and_report
from svmsolve.compute.threads import limit_threads
from svmsolve.engine.options import split_options
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.output import check_outputs
from svmsolve.results.fit_result import ClassifierFit, FitResult

DIRECTORY_READ_OPTIONS = ("label", "scale", "ignore")


def run_train(
    data_path: str, fold_count: int | None, seed: int, scheduler: str | None, options: Options
) -> int:
    check_outputs([options.output_path], [data_path, options.test_path])
    if Path(data_path).is_dir():
        if fold_count is not None:
            raise UnsupportedError("--folds is not supported for a Parquet directory; pass --test FILE")
        return _train_on_directory(data_path, scheduler, options)
    if scheduler is not None:
        raise InputError(f"--scheduler requires a Parquet directory, and {data_path} is not a directory")
    with limit_threads(options.threads):
        data = load_training_data(data_path, options, keep_raw=fold_count is not None)
        test_data = load_test_data(data.preprocessing, options)
        reports = {}
        folds_converged = True
        if fold_count is not None:
            reports["cross_validation"], folds_converged = run_cross_validation(
                data, options, fold_count, seed
            )
        fit = fit_model(
            data.X, data.y, build_solve_kwargs(options, data.preprocessing, data.y), reports_sample=True
        )
        reports = build_training_reports(fit, data) | reports
        saved = to_saved_model(fit, data.preprocessing)
        exit_code = save_and_report(saved, len(data.line_numbers), reports, test_data, options)
    return exit_code if folds_converged else EXIT_NOT_CONVERGED


def _train_on_directory(directory: str, scheduler: str | None, options: Options) -> int:
    _validate_directory_options(options)
    set_stage(f"solving for {directory}; use smaller files or row groups")
    with nullcontext() if scheduler is None else _open_dask_client(scheduler):
        from svmsolve.distributed.fit import solve_partitioned
        from svmsolve.distributed.problem_setup import ClassOptions
        from svmsolve.io.tables.parquet_directory import read_parquet_directory

        data = read_parquet_directory(directory, task=options.task, **options.read_kwargs)
        print_stderr(*data.notes)
        test_data = load_test_data(data.preprocessing, options)
        kwargs = build_solve_kwargs(options, data.preprocessing, data.target_sample)
        class_options = ClassOptions(kwargs.pop("class_weight", None), kwargs.pop("multiclass", "ovo"))
        with limit_threads(options.threads):
            fit = solve_partitioned(data.X, data.y, None, class_options, *split_options(kwargs)).result
        if isinstance(fit, FitResult):
            saved = to_saved_model(
                fit if isinstance(fit, ClassifierFit) else fit.solutions[0], data.preprocessing
            )
        else:
            saved = SavedModel(fit.model, tuple(fit.solutions), data.preprocessing)
        return save_and_report(saved, fit.row_count, {}, test_data, options)


def _validate_directory_options(options: Options) -> None:
    kwargs = options.solve_kwargs
    unsupported = ["task one_class"] if options.task == "one_class" else []
    unsupported += [
        name.replace("_", "-") for name in options.read_kwargs if name not in DIRECTORY_READ_OPTIONS
    ]
    unsupported += [name for name in ("nu", "probability") if name in kwargs]
    if options.kernel == "precomputed":
        unsupported.append("kernel precomputed")
    if kwargs.get("penalty", "l2") != "l2":
        unsupported.append(f"penalty {kwargs['penalty']}")
    if unsupported:
        raise UnsupportedError(
            f"--{unsupported[0]} is not supported for a Parquet directory; remove it, or pass a single file"
        )


def _open_dask_client(scheduler: str) -> AbstractContextManager[Any]:
    try:
        from distributed import Client

        client: AbstractContextManager[Any] = Client(scheduler)
    except ImportError:
        raise UnsupportedError("--scheduler requires Dask; install svmsolve's dask extra") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot connect to --scheduler {scheduler}: {error}") from error
    return client
