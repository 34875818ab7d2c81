"""What is known about a model that another tool fitted."""

from dataclasses import dataclass

from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.model import Model

TOOLS = ("LIBSVM", "LIBLINEAR", "scikit-learn")
PARAMETERS = ("C", "nu", "epsilon", "loss", "support", "balanced_weights")


@dataclass(frozen=True)
class ModelOrigin:
    """An imported model has this instead of certificates.

    `unknown` lists the `PARAMETERS` whose values are placeholders: "C", "nu" and "epsilon" in `form`; "loss"
    if svmsolve has no such loss (logistic, Crammer-Singer); "support" for the support vectors' indices; and
    "balanced_weights" for the factors that class_weight="balanced" gave a LinearSVC.
    """

    tool: str  # one of TOOLS
    model_type: str  # the file's svm_type or solver_type, or the estimator's class name
    form: ProblemSpec  # `intercept_scaling` is set if the tool penalized the intercept
    unknown: tuple[str, ...] = ()
    class_weights: tuple[float, ...] | None = None  # each class's factor of C, if known and not all 1

    def describe_model(self, model: Model) -> str:
        subject = f"{len(model.classes):,} classes" if model.task == "classification" else model.task
        return (
            f"{self.tool} model ({self.model_type}) for {subject} on {model.n_features:,} features: "
            f"{self.form.kernel} kernel\n  imported, so it has no certificate"
        )

    def get_parameter(self, name: str) -> float | None:
        """The value of "C", "nu" or "epsilon", or None if it is unknown or the model has none."""
        is_absent = name in self.unknown or (name == "C" and not self.form.has_C)
        return None if is_absent else getattr(self.form, name)
