"""Runs the command line in the test process."""

import json

import pytest
from click.testing import CliRunner

from svmsolve.cli import main


def run_cli(command, exit_code=0, stdin=None):
    result = CliRunner().invoke(main, command, stdin, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def run_cli_json(command, exit_code=0):
    return json.loads(run_cli(f"{command} --json", exit_code).stdout, parse_constant=pytest.fail)
