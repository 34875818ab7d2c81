"""Exceptions and warnings."""


class InputError(ValueError):
    """The data or a parameter is invalid. This is the base class of the other errors."""


class UnsupportedError(InputError):
    """The solver, model or input type does not support an option. The message names those that do."""


class TooLargeError(InputError):
    """The input exceeds a documented size limit."""


class NotSeparableError(InputError):
    """No margin exists, for `C=inf` or for a ν-SVC whose ν is too small."""


class FileFormatError(InputError):
    """A data file or a model file cannot be read."""


class GridEdgeWarning(UserWarning):
    """A search's best value is at the edge of its grid, so a better one may be outside it."""


class ConvergenceWarning(UserWarning):
    """A solve stopped before its gap reached `tol`."""
