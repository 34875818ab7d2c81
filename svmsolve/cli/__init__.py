"""The command-line interface."""

from svmsolve.cli.main import main

__all__ = ["main"]
