"""Formats tables, titles and formulas as plain text or notebook HTML."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from svmsolve.problem.spec import ProblemSpec

Cells = Sequence[Sequence[str]]
ASCII = {
    "½‖w‖": "1/2 ||w||",
    "‖w‖₁": "||w||_1",
    "‖": "||",
    "Σᵢ": "sum_i",
    "Σⱼ": "sum_j",
    "Σₖ": "sum_k",
    "Σ": "sum ",
    "ᵢₖ": "_ik",
    "ᵢ": "_i",
    "ⱼ": "_j",
    "²": "^2",
    "½": "1/2",
    "·": " . ",
    "−": "-",
    "≤": "<=",
    "≥": ">=",
    "α": "alpha",
    "β": "beta",
    "ε": "epsilon",
    "μ": "mu",
    "ν": "nu",
    "ξ": "xi",
    "ρ": "rho",
    "φ": "phi",
    "ℓ": "loss",
}


def format_text_table(lines: Cells, left_columns: int = 1) -> str:
    """Align the first `left_columns` columns to the left, and the other, numeric ones to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def justify_cell(index: int, cell: str) -> str:
        return cell.ljust(widths[index]) if index < left_columns else cell.rjust(widths[index])

    return "\n".join("  ".join(justify_cell(*cell) for cell in enumerate(line)).rstrip() for line in lines)


def _escape_html(text: str) -> str:
    # Notebooks typeset the text between two dollar signs, unless those are in separate elements.
    return escape(text).replace("$", "<span>$</span>")


def format_html_table(lines: Cells, caption: str, *, header: bool = True, left_columns: int = 1) -> str:
    def format_row(line: Sequence[str], tag: str) -> str:
        alignments = ["left"] * left_columns + ["right"] * len(line)
        pairs = zip(alignments, line, strict=False)
        return "".join(
            f'<{tag} style="text-align:{alignment}">{_escape_html(cell)}</{tag}>' for alignment, cell in pairs
        )

    body = "".join(
        f"<tr>{format_row(line, 'th' if header and not i else 'td')}</tr>" for i, line in enumerate(lines)
    )
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f'<caption style="text-align:left">{_escape_html(caption)}</caption>{body}</table>'
    )


def format_cells(formats: Mapping[str, str], records: Sequence[Mapping[str, Any]]) -> Cells:
    """A header row, and a row for each record with each value in its column's format."""
    lines = [
        ["" if value is None else formats[name].format(value) for name, value in record.items()]
        for record in records
    ]
    return [list(records[0]), *lines]


def convert_to_ascii(formula: str) -> str:
    """Printed text must be ASCII, since redirected output on Windows cannot encode Greek letters."""
    return replace_symbols(formula, ASCII)


def replace_symbols(formula: str, symbols: dict[str, str]) -> str:
    for symbol, replacement in symbols.items():
        formula = formula.replace(symbol, replacement)
    return formula


def format_title(form: ProblemSpec, n_rows: int, n_features: int, C_text: str | None = None) -> str:
    settings = [f"{form.kernel} kernel", f"{form.loss_name} loss"]
    if form.penalty != "l2":
        ratio = f" (l1_ratio={form.l1_ratio:g})" if form.penalty == "elasticnet" else ""
        settings.append(f"{form.penalty} penalty{ratio}")
    if form.has_C:
        settings.append(C_text or f"C={form.C:g}")
    if form.epsilon is not None:
        settings.append(f"epsilon={form.epsilon:g}")
    if form.nu is not None:
        settings.append(f"nu={form.nu:g}")
    if not form.fit_intercept:
        settings.append("no intercept")
    if form.intercept_scaling is not None:
        settings.append(f"intercept_scaling={form.intercept_scaling:g}")
    alpha_sum = f"{n_rows:,} rows x {n_features:,} features"
    return f"{form.model_name} on {alpha_sum}: {', '.join(settings)}"
