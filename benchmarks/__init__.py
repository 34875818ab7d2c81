"""Benchmarks against other SVM implementations. Run `python -m benchmarks --help`."""
