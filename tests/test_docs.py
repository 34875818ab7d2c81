"""The code in the README and the docs runs, their links resolve, and api.md is up to date."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import svmsolve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
API_REFERENCE = ROOT / "docs" / "api.md"


def extract_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def run_python(code, working_directory):
    command = [sys.executable, "-X", "utf8", "-W", "error::RuntimeWarning", "-c", code]
    process = subprocess.run(
        command, cwd=working_directory, capture_output=True, encoding="utf-8", timeout=600
    )
    assert process.returncode == 0, process.stderr
    assert "ConvergenceWarning" not in process.stderr
    return process.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if extract_code_blocks(page, "python")], ids=lambda p: p.name
)
@pytest.mark.extended
def test_page_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    run_python("\n".join(extract_code_blocks(page, "python")), tmp_path)


def test_readme_output_matches_its_example(tmp_path):
    def strip_nondeterministic(text):  # timings, and gaps at the level of rounding error
        return re.sub(
            r"[\d.e-]+ s$| +[\d.]+(?=  26\.\d{7}  26)|\d\.\de(-1\d|\+00)", "", text, flags=re.MULTILINE
        )

    output = run_python("\n".join(extract_code_blocks(PAGES[0], "python")), tmp_path)
    assert strip_nondeterministic(output) == strip_nondeterministic(
        extract_code_blocks(PAGES[0], "output")[0]
    )


def extract_anchors(page):
    """The anchors that GitHub generates from the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in extract_anchors(target), f"{target.name} has no heading for #{anchor}"


def test_api_reference_is_up_to_date(tmp_path):
    generated = tmp_path / "api.md"
    subprocess.run([sys.executable, ROOT / "docs" / "write_api.py", generated], check=True)
    assert API_REFERENCE.read_text(encoding="utf-8") == generated.read_text(encoding="utf-8"), (
        "run `make docs`"
    )


def test_api_reference_lists_every_public_name():
    text = API_REFERENCE.read_text(encoding="utf-8")
    entries = re.findall(r"^(?:### |\| `)([\w.]+)", text, re.MULTILINE)
    public = {*svmsolve.__all__, *(f"plot.{name}" for name in svmsolve.plot.__all__)}
    assert public - set(entries) == set()
    assert "|  |" not in text, "an estimator's member has no docstring"


def test_version_matches_pyproject_and_changelog():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    releases = re.findall(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert svmsolve.__version__ == project["version"] == releases[0]
