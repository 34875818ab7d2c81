import argparse
import os
from importlib import import_module

from benchmarks import report

# Each suite's function takes the data directory and returns a list of tables. Its module is imported on
# demand, so a suite needs only its own baselines installed.
DEFAULT_SUITES = {
    "unseen": "unseen.run_suite",
    "linear": "linear.run_main_suite",
    "linear-further": "linear.run_extended_suite",
    "linear-svc": "linear_svc.run_suite",
    "kernel": "kernel.run_main_suite",
    "kernel-further": "kernel.run_extended_suite",
    "embeddings": "estimators.run_embeddings_suite",
    "everyday": "estimators.run_svc_suite",
    "searches": "selection.run_search_suite",
    "models": "estimators.run_models_suite",
    "grid": "grid.run_coarse_suite",
    "qp": "qp.run_suite",
    "selection": "selection.run_selection_suite",
    "probabilities": "probabilities.run_suite",
    "small": "overhead.run_suite",
    "start-up": "startup.run_suite",
    "predict": "prediction.run_suite",
    "onnx": "onnx_graphs.run_suite",
    "scaling": "scaling.run_scaling_suite",
    "covtype": "scaling.run_covtype_suite",
    "threads": "hardware.run_threads_suite",
    "gpu": "hardware.run_gpu_suite",
    "commands": "commands.run_suite",
    "distributed": "distributed.run_suite",
    "time-limit": "large_data.run_time_limit_suite",
    "refit": "large_data.run_refit_suite",
    "cluster": "large_data.run_cluster_suite",
}
SUITES = DEFAULT_SUITES | {"grid-whole": "grid.run_full_suite", "files": "linear.run_files_suite"}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time svmsolve against baselines.")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all but the last two")
    parser.add_argument("--data", default=os.environ.get("SVMSOLVE_DATA"), help="a directory of LIBSVM files")
    parser.add_argument("--write", action="store_true", help="update the tables and the chart in docs")
    arguments = parser.parse_args()
    if not arguments.data and arguments.suites != ["unseen"]:  # "unseen" reads installed packages
        parser.error("no data directory; pass --data or set SVMSOLVE_DATA to a directory of LIBSVM files")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    tables = []
    for suite in arguments.suites or DEFAULT_SUITES:
        module, function = SUITES[suite].split(".")
        for table in getattr(import_module(f"benchmarks.{module}"), function)(arguments.data):
            tables.append(table)
            print(f"## {table.name}\n\n{table}\n", flush=True)
        if arguments.write:
            report.write_tables(tables)
    if arguments.write:
        report.draw_chart()


if __name__ == "__main__":
    main()
