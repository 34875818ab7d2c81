"""Matplotlib plots. Each function takes `ax=` and returns the Axes that it drew on."""

from svmsolve.plot.curves import compare, losses
from svmsolve.plot.path_plot import path
from svmsolve.plot.zone_plot import zones

__all__ = ["compare", "losses", "path", "zones"]
