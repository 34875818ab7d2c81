"""The estimators with default parameters, against the fastest baseline, on real data not used for tuning.

The cases were chosen by shape, before any was timed. To keep the results unbiased, never tune on these data
sets, and never drop or change a case because of its result. The data comes from Debian packages:

apt-get install --no-install-recommends wordnet-base r-cran-{mlbench,kernlab,modeldata,dslabs,ggplot2}
"""

import io
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder, StandardScaler, scale

import svmsolve
from benchmarks.baselines import compare_with_fastest
from benchmarks.harness import Table, format_shape

WORDNET_DIRECTORY = Path("/usr/share/wordnet")
NOT_INSTALLED_STATUS = 3  # R's exit status for a missing package; its own errors exit with 1
# Factors get a prefix, so that numeric levels are not parsed as numbers.
R_EXPORT_SCRIPT = """
if (system.file(package = "{package}") == "") quit(status = {not_installed})
data("{item}", package = "{package}")
frame <- rapply(data.frame({frame}), function(x) paste("level", x), "factor", how = "replace")
write.csv(frame, row.names = FALSE)
"""


class RData(NamedTuple):
    """A data frame in an R package. `frame` is its variable name, if that differs from `item`."""

    package: str
    item: str
    target: str
    dropped_columns: tuple = ()  # identifiers, and columns that leak the target
    frame: str = ""
    log_target: bool = False  # for prices and times, which have long tails

    def read_frame(self):
        if not shutil.which("Rscript"):
            return None
        script = R_EXPORT_SCRIPT.format(
            package=self.package,
            item=self.item,
            frame=self.frame or self.item,
            not_installed=NOT_INSTALLED_STATUS,
        )
        process = subprocess.run(["Rscript", "-"], input=script.encode(), stdout=subprocess.PIPE, check=False)
        if process.returncode == NOT_INSTALLED_STATUS:
            return None
        process.check_returncode()
        features = pd.read_csv(io.BytesIO(process.stdout)).drop(columns=list(self.dropped_columns)).dropna()
        target = features.pop(self.target)
        return features, np.log(target) if self.log_target else target


class WordNetGlosses(NamedTuple):
    """WordNet's definitions. The class is the `topic`, such as animals or foods, or the part of `speech`."""

    parts_of_speech: tuple
    target: str

    def read_frame(self):
        if not WORDNET_DIRECTORY.is_dir():
            return None
        records = [
            {"text": line.partition("|")[2], "topic": line.split()[1], "speech": part}
            for part in self.parts_of_speech
            for line in (WORDNET_DIRECTORY / f"data.{part}").read_text(encoding="utf-8").splitlines()
            if not line.startswith(" ")  # the license is indented
        ]
        frame = pd.DataFrame(records)
        return frame[["text"]], frame[self.target]


DATASETS = {
    "glass": RData("mlbench", "Glass", "Type"),
    "ionosphere": RData("mlbench", "Ionosphere", "Class"),
    "pima": RData("mlbench", "PimaIndiansDiabetes", "diabetes"),
    "satellite": RData("mlbench", "Satellite", "classes"),
    "shuttle": RData("mlbench", "Shuttle", "Class"),
    "soybean": RData("mlbench", "Soybean", "Class"),
    "vehicle": RData("mlbench", "Vehicle", "Class"),
    "vowel": RData("mlbench", "Vowel", "Class", dropped_columns=("V1",)),
    "musk": RData("kernlab", "musk", "Class"),
    "caravan insurance": RData("kernlab", "ticdata", "CARAVAN"),
    "olive oils": RData("dslabs", "olive", "area", dropped_columns=("region",)),
    "tissue genes": RData("dslabs", "tissue_gene_expression", "y"),
    "diamond cuts": RData("ggplot2", "diamonds", "cut"),
    "diamond prices": RData("ggplot2", "diamonds", "price", log_target=True),
    "Alzheimer's": RData("modeldata", "ad_data", "Class"),
    "Ames houses": RData("modeldata", "ames", "Sale_Price", log_target=True),
    "car prices": RData("modeldata", "car_prices", "Price", log_target=True),
    "cells": RData("modeldata", "cells", "class", dropped_columns=("case",)),
    "check times": RData(
        "modeldata", "check_times", "check_time", dropped_columns=("package", "status"), log_target=True
    ),
    "Chicago trains": RData("modeldata", "Chicago", "ridership", dropped_columns=("date",)),
    "compute jobs": RData("modeldata", "hpc_data", "class"),
    "credit scoring": RData("modeldata", "credit_data", "Status"),
    "food reviews": RData(
        "modeldata", "small_fine_foods", "score", dropped_columns=("product",), frame="training_data"
    ),
    "Lending Club": RData("modeldata", "lending_club", "Class"),
    "Parkinson's speech": RData("modeldata", "pd_speech", "class"),
    "WordNet nouns": WordNetGlosses(("noun",), "topic"),
    "WordNet verbs": WordNetGlosses(("verb",), "topic"),
    "WordNet, all": WordNetGlosses(("noun", "verb", "adj", "adv"), "speech"),
}


class Case(NamedTuple):
    dataset: str
    class_name: str
    kernel: str | None = None  # None for the estimator's default
    max_rows: int | None = None  # 5,000 for `SMALL_CASES`; otherwise it keeps each baseline under about 15 s


SMALL_CASES = [
    Case("glass", "SVC"),
    Case("Parkinson's speech", "SVC"),
    Case("ionosphere", "SVC"),
    Case("musk", "SVC"),
    Case("soybean", "SVC"),
    Case("vowel", "SVC"),
    Case("cells", "SVC"),
    Case("food reviews", "SVC"),
    Case("compute jobs", "SVC"),
    Case("satellite", "SVC", max_rows=5000),
    Case("tissue genes", "SVC", kernel="linear"),
    Case("olive oils", "SVC", kernel="linear"),
    Case("pima", "SVC", kernel="linear"),
    Case("vehicle", "SVC", kernel="linear"),
    Case("credit scoring", "SVC", kernel="linear"),
    Case("Alzheimer's", "LinearSVC"),
    Case("soybean", "LinearSVC"),
    Case("food reviews", "LinearSVC"),
    Case("satellite", "LinearSVC", max_rows=5000),
    Case("car prices", "SVR"),
    Case("Ames houses", "SVR"),
    Case("Chicago trains", "SVR", max_rows=5000),
    Case("vehicle", "NuSVC"),
    Case("cells", "OneClassSVM"),
]
LARGE_CASES = [
    Case("caravan insurance", "SVC"),
    Case("Lending Club", "SVC"),
    Case("WordNet verbs", "SVC"),
    Case("diamond cuts", "SVC", max_rows=40_000),
    Case("shuttle", "SVC"),
    Case("caravan insurance", "LinearSVC"),
    Case("diamond cuts", "LinearSVC"),
    Case("WordNet nouns", "LinearSVC"),
    Case("WordNet, all", "LinearSVC"),
    Case("check times", "SVR"),
    Case("diamond prices", "SVR"),
    Case("shuttle", "OneClassSVM", max_rows=20_000),
]


@cache
def _read_dataset(name):
    return DATASETS[name].read_frame()


def _encode_features(features):
    """Encode a single column as tf-idf text. Otherwise standardize numbers and one-hot encode categories."""
    if features.shape[1] == 1:
        return TfidfVectorizer().fit_transform(features.squeeze()).sorted_indices()
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(drop="if_binary", sparse_output=False),
    )
    return np.ascontiguousarray(encoder.fit_transform(features))


def _load_dataset(name, max_rows=None):
    """Return shuffled rows, with class indices or standardized targets. None if the set is not installed."""
    if (dataset := _read_dataset(name)) is None:
        return None
    features, target = dataset
    indices = np.random.default_rng(0).permutation(len(target))[:max_rows]
    target = target.iloc[indices]
    if pd.api.types.is_numeric_dtype(target):
        y = scale(target)
    else:
        y, _ = pd.factorize(target, sort=True)
    return _encode_features(features.iloc[indices]), y


def _compare_estimators(table_name, cases):
    columns = ["data", "rows × features", "classes", "model", "svmsolve", "gap", "fastest peer", "lead"]
    table = Table(table_name, columns)
    for name, class_name, kernel, max_rows in cases:
        if (dataset := _load_dataset(name, max_rows)) is None:
            continue
        X, y = dataset
        options = {"kernel": kernel} if kernel else {}
        estimator = getattr(svmsolve, class_name)(**options)
        estimator.fit(X, y)  # JIT warm-up
        table.add_row(
            name,
            format_shape(X),
            len(estimator.classes_) if class_name.endswith("SVC") else "",
            f"{class_name}, {kernel}" if kernel else class_name,
            *compare_with_fastest(table, estimator, X, y, **options),
        )
    return table.with_summary()


def run_suite(directory):
    return [
        _compare_estimators("unseen-everyday", SMALL_CASES),
        _compare_estimators("unseen-large", LARGE_CASES),
    ]
