"""The build backend: setuptools, with a step that adds the solvers' machine code to a wheel.

A wheel gets the code for each instruction set level that the build host supports, or for the levels in
SVMSOLVE_LEVELS, separated by spaces. An editable install gets none, and needs none of the build's libraries.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403  (the hooks that are not replaced here)
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

COMPILER_LIBRARIES = {
    "numpy",
    "scipy",
    "numba",
    "joblib",
    "threadpoolctl",
}  # that the compiled modules import
BUILD_SCRIPT = (
    "import sys; from svmsolve.compute.precompile import build_wheel_code as run; run(sys.argv[1:])"
)


def get_requires_for_build_wheel(config_settings=None):
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    libraries = [line for line in project["dependencies"] if re.match(r"\w+", line)[0] in COMPILER_LIBRARIES]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *libraries]


class BuildWithMachineCode(build_py):
    def run(self):
        if self.editable_mode:
            return super().run()
        shutil.rmtree(self.build_lib, ignore_errors=True)  # an earlier build's files would enter the wheel
        super().run()
        levels = os.environ.get("SVMSOLVE_LEVELS", "").split()
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "-c", BUILD_SCRIPT, *levels]
        subprocess.run(command, cwd=self.build_lib, env=environment, check=True)
        return None


class PlatformWheel(bdist_wheel):
    """Tags the wheel with its Python version and platform, on which the machine code depends."""

    def finalize_options(self):
        self.distribution.has_ext_modules = lambda: True
        super().finalize_options()
