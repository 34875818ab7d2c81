"""Data sets: a directory of LIBSVM files, Fashion-MNIST, scikit-learn's bundled sets, and synthetic data.

scikit-learn is imported lazily, so that it does not add to the peak memory that the covtype suite reports.
"""

import gzip
import os
from functools import lru_cache
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import svmsolve

# The default is where Debian's dataset-fashion-mnist installs it.
FASHION_MNIST_DIRECTORY = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
MAX_SPARSE_DENSITY = 0.2  # denser data is passed to every implementation as a dense array
LATENT_DIMENSION, CLASS_SPREAD, NOISE = 48, 0.25, 0.5  # a linear model's test accuracy is then 70 to 95%
FILE_SUFFIXES = (".xz", ".gz", ".bz2", ".svm", ".libsvm", ".txt")
BUNDLED_DATASETS = ("iris", "wine", "breast cancer", "digits")


def find_data_files(directory, recursive=False):
    """Map each data file's name, without `FILE_SUFFIXES`, to its path."""
    paths = {}
    for path in sorted(Path(directory).glob("**/*" if recursive else "*")):
        name = path.name
        for suffix in FILE_SUFFIXES:
            name = name.removesuffix(suffix)
        if path.is_file() and path.suffix not in (".md", ".csv"):
            paths[name] = path
    return paths


def has_dataset(directory, name):
    if name == "Fashion-MNIST":
        return FASHION_MNIST_DIRECTORY.is_dir()
    return name == "sequences" or name in find_data_files(directory, recursive=True)


def _read_fashion_mnist(part, header_bytes):
    compressed = (FASHION_MNIST_DIRECTORY / f"train-{part}-ubyte.gz").read_bytes()
    return np.frombuffer(gzip.decompress(compressed), "u1")[header_bytes:]


def _make_sequences():
    """2,000 synthetic strings of 60 letters, in 180 binary columns. A short motif determines the class."""
    rng = np.random.default_rng(0)
    y = rng.random(2000) < 0.5
    letters = rng.integers(4, size=(2000, 60))
    is_motif = y[:, None] & (rng.random(letters.shape) < np.exp(-(((np.arange(60) - 30) / 5) ** 2)) * 0.8)
    letters = np.where(is_motif, np.arange(60) % 3, letters)
    return (letters[:, :, None] == np.arange(3)).reshape(2000, 180).astype(float), y


@lru_cache(maxsize=2)
def _read_dataset(directory, name):
    if name == "sequences":
        return _make_sequences()
    if name == "Fashion-MNIST":
        images = _read_fashion_mnist("images-idx3", 16)
        return images.reshape(-1, 784) / 255, _read_fashion_mnist("labels-idx1", 8)
    X, y = svmsolve.read_libsvm(find_data_files(directory, recursive=True)[name.removesuffix(", 7 classes")])
    X = X.toarray() if X.nnz > MAX_SPARSE_DENSITY * X.shape[0] * X.shape[1] else X
    if name == "covtype":  # the standard binary version
        return (X - X.min(axis=0)) / np.ptp(X, axis=0), y == 2
    return (X - X.mean(axis=0)) / X.std(axis=0) if name == "magic04" else X, y


def load_dataset(directory, name, *, row_count=None, dense=False, binary=True):
    """With `binary`, the classes at odd indices among the sorted labels become +1, and the others −1."""
    X, y = _read_dataset(directory, name)
    y = np.unique(y, return_inverse=True)[1] % 2 * 2.0 - 1 if binary else y
    if row_count:
        indices = np.random.default_rng(0).permutation(len(y))[:row_count]
        X, y = X[indices], y[indices]
    return X.toarray() if dense and sp.issparse(X) else X, y


def load_bundled(name):
    """Load one of `BUNDLED_DATASETS`."""
    import sklearn.datasets

    return getattr(sklearn.datasets, f"load_{name.replace(' ', '_')}")(return_X_y=True)


def load_scaled(directory, name, row_count=None):
    """Load with dense columns standardized, or sparse rows scaled to unit norm. None if the set is missing.

    `name` may also be a bundled data set, or "N classes" for N Gaussian clusters.
    """
    from sklearn.datasets import make_blobs
    from sklearn.preprocessing import normalize, scale

    if name in BUNDLED_DATASETS:
        X, y = load_bundled(name)
    elif name.endswith(" classes"):
        class_count = int(name.split()[0])
        X, y = make_blobs(20 * class_count, 32, centers=class_count, cluster_std=8, random_state=0)
    elif has_dataset(directory, name):
        X, y = load_dataset(directory, name, row_count=row_count, binary=False)
    else:
        return None
    return (normalize(X) if sp.issparse(X) else scale(X)), y


def make_embeddings(row_count, feature_count, class_count, *, unit_norm=True):
    """Synthetic float32 embeddings: overlapping classes in a latent subspace, plus noise in every feature.

    With `unit_norm` they resemble sentence embeddings. Otherwise they are the ReLU outputs of a layer.
    """
    rng = np.random.default_rng(0)
    y = np.arange(row_count) % class_count
    centers = (
        rng.normal(size=(class_count, LATENT_DIMENSION)) * CLASS_SPREAD * np.log2(2 * class_count) ** 0.5
    )
    latent = centers[y] + rng.normal(size=(row_count, LATENT_DIMENSION))
    latent /= np.arange(1, LATENT_DIMENSION + 1) ** 0.25
    X = latent.astype(np.float32) @ rng.standard_normal((LATENT_DIMENSION, feature_count), np.float32)
    X /= X.std()
    X += NOISE * rng.standard_normal(X.shape, np.float32) + rng.standard_normal(feature_count, np.float32) / 2
    return X / np.linalg.norm(X, axis=1, keepdims=True) if unit_norm else np.maximum(X, 0), y
