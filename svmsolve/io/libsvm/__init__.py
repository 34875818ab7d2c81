"""The LIBSVM data and model formats."""
