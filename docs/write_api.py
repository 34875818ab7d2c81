"""Write api.md from the public signatures and docstrings. Usage: write_api.py [FILE]

Annotations are left out, since their text differs between versions of Python and NumPy.
"""

import dataclasses
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from enum import Enum
from pathlib import Path

import svmsolve
from svmsolve.analysis.comparison import Comparison
from svmsolve.constraints.formulation import SolvableFormulation
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.model_selection.leave_one_out import LeaveOneOut
from svmsolve.model_selection.paths import Path as SolutionPath
from svmsolve.results.explanation import Explanation
from svmsolve.results.least_margins import LeastMargins

SIGNATURE_WIDTH = 100  # browsers do not wrap code blocks
INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings. Every name is in `svmsolve`, and the
[glossary](glossary.md) explains the terms. For examples, start with [the Python interface](interface.md).

[Functions](#functions) · [Results](#results) · [Estimators](#estimators) · [Pictures](#pictures) ·
[Zones](#zones) · [Errors and warnings](#errors-and-warnings)"""

FUNCTIONS = (
    "solve formulate compare path leave_one_out audit save load export_model import_model read_libsvm "
    "precompile_solvers"
)

# Each result class's section title and guide page.
RESULTS = {
    svmsolve.Solution: ("Solution", "interface.md#the-solution"),
    SolvableFormulation: ("The result of formulate", "constraints.md#formulate"),
    Comparison: ("The result of compare", "interface.md#compare"),
    SolutionPath: ("The result of path", "interface.md#path"),
    LeaveOneOut: ("The result of leave_one_out", "interface.md#leave_one_out"),
    SavedModel: ("The result of load", "model-file.md#a-loaded-model"),
    Explanation: ("The result of explain", "inspecting.md#explaining-a-prediction"),
    LeastMargins: ("The result of least_margins", "inspecting.md#margins-and-zones"),
}

# Internal members, which have no leading underscore because other modules use them.
INTERNAL = {
    svmsolve.Solution: "form norm_squared run margin_parameter stored_counts per_row scorer "
    "index row_indices weights stationarity "
    "shifts with_zone_tolerance",
    SolvableFormulation: "parts variables set_values",
    SavedModel: "model scores_pairs row_counts apply_scaling widen_model from_pipeline zone_tolerances",
    Explanation: "by_rows",
    LeastMargins: "codes predicted_codes rival_codes index to_columns",
    svmsolve.SVCCV: "get_metadata_routing",
    svmsolve.SVRCV: "get_metadata_routing",
}


def collapse_whitespace(text):
    return " ".join(text.split())


def parse_docstring(documented):
    """Return the paragraphs, and the entries of the final `Args:` or `Attributes:` section by name."""
    text = inspect.cleandoc(documented.__doc__ or "")
    prose, *section = re.split(r"^(?:Args|Attributes):\n", text, flags=re.MULTILINE)
    entries = re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {8}.*)*)", "".join(section), re.MULTILINE)
    paragraphs = [collapse_whitespace(paragraph) for paragraph in prose.split("\n\n") if paragraph.strip()]
    return paragraphs, {names: collapse_whitespace(description) for names, description in entries}


def format_signature(name, function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


def format_names(names):
    return ", ".join(f"`{name}`" for name in names.split(", "))


def format_table(header, rows):
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [header, *rows]]
    head, *body = [f"| {line} |" for line in lines]
    return "\n".join([head, "|---" * len(header) + "|", *body]) if body else ""


def get_methods_and_properties(cls):
    # scikit-learn's `available_if` wraps a method.
    unwrapped = {
        name: inspect.unwrap(member)
        for name, member in vars(cls).items()
        if not isinstance(member, classmethod)
    }
    return {
        name: member
        for name, member in unwrapped.items()
        if inspect.isfunction(member) or isinstance(member, property)
    }


def describe_members(cls):
    """Map each attribute's or method's label to its description, omitting those from other packages."""
    attribute_docs = {}  # from `Attributes:` sections
    defined = {}
    if dataclasses.is_dataclass(cls):
        defined = {field.name: field for field in dataclasses.fields(cls)}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("svmsolve"):
            attribute_docs |= parse_docstring(base)[1]
            defined |= get_methods_and_properties(base)
    descriptions = {format_names(names): description for names, description in attribute_docs.items()}
    skipped = ", ".join(attribute_docs).split(", ") + INTERNAL.get(cls, "").split()
    for name, member in defined.items():
        if name.startswith("_") or name in skipped:
            continue
        label = format_signature(name, member) if inspect.isfunction(member) else name
        is_field = isinstance(member, dataclasses.Field)
        descriptions[f"`{label}`"] = "" if is_field else " ".join(parse_docstring(member)[0])
    return dict(sorted(descriptions.items(), key=lambda item: item[0].lower()))


def render_callable(name, function):
    paragraphs, arguments = parse_docstring(function)
    signature = textwrap.fill(format_signature(name, function), SIGNATURE_WIDTH, subsequent_indent="    ")
    rows = [(format_names(names), description) for names, description in arguments.items()]
    return [
        f"### {name}",
        f"```text\n{signature}\n```",
        *paragraphs,
        format_table(("argument", "meaning"), rows),
    ]


def render_result(cls, title, guide_page):
    descriptions = describe_members(cls)
    rows = [(label, description) for label, description in descriptions.items() if description]
    others = ", ".join(label for label, description in descriptions.items() if not description)
    # A dataclass with no docstring gets its signature as `__doc__`.
    paragraphs = [] if cls.__doc__.startswith(f"{cls.__name__}(") else parse_docstring(cls)[0]
    undocumented_note = f"It {'also has' if rows else 'has'} {others}. " if others else ""
    guide = f"See [the guide]({guide_page})."
    return [f"### {title}", *paragraphs, format_table(("member", "meaning"), rows), undocumented_note + guide]


def render_estimators(estimators):
    """Render each estimator's parameters, and then one table of all their members."""
    blocks = []
    owners = defaultdict(list)
    for name, cls in estimators.items():
        blocks += render_callable(name, cls)
        for row in describe_members(cls).items():
            owners[row].append(name)
    rows = []
    for (label, description), names in sorted(owners.items()):
        others = [name for name in estimators if name not in names]
        owner_label = ", ".join(names)
        if len(others) < len(names):
            owner_label = f"all but {', '.join(others)}" if others else "all"
        rows.append((label, owner_label, description))
    note = "scikit-learn's usual ones, such as `get_params` and `classes_`, are left out."
    return [
        *blocks,
        "### Methods and fitted attributes",
        note,
        format_table(("member", "of", "meaning"), rows),
    ]


def render_page():
    public = {name: getattr(svmsolve, name) for name in svmsolve.__all__}
    classes = {name: cls for name, cls in public.items() if inspect.isclass(cls)}
    blocks = [INTRODUCTION, "## Functions"]
    for name in FUNCTIONS.split():
        blocks += render_callable(name, public[name])
    blocks.append("## Results")
    for cls, (title, guide) in RESULTS.items():
        blocks += render_result(cls, title, guide)
    blocks.append("## Estimators")
    blocks.append(
        "[scikit-learn estimators](scikit-learn.md) has examples, and every difference from theirs."
    )
    blocks += render_estimators({name: cls for name, cls in classes.items() if hasattr(cls, "fit")})
    blocks += ["## Pictures", svmsolve.plot.__doc__ + " [Pictures](pictures.md) shows them."]
    for name in svmsolve.plot.__all__:
        blocks += render_callable(f"plot.{name}", getattr(svmsolve.plot, name))
    zones = [
        (
            f"`{name}`",
            ", ".join(f"`{zone.name}` = {zone.value}" for zone in cls),
            collapse_whitespace(cls.__doc__),
        )
        for name, cls in classes.items()
        if issubclass(cls, Enum)
    ]
    errors = [
        (f"`{name}`", f"`{cls.__base__.__name__}`", collapse_whitespace(cls.__doc__))
        for name, cls in classes.items()
        if issubclass(cls, Exception)
    ]
    blocks += ["## Zones", format_table(("name", "members", "meaning"), zones)]
    blocks += ["## Errors and warnings", format_table(("name", "a kind of", "meaning"), errors)]
    return "\n\n".join(block for block in blocks if block) + "\n"


if __name__ == "__main__":
    file = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("api.md")
    file.write_text(render_page(), encoding="utf-8")
