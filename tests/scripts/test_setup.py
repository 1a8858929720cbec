"""Which Python scripts/setup.sh takes. It stops at the compiler, which is missing here."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edge_rec.remote.installer import CHECK_PYTHON
from tests.support.sshd import linked_venv

ROOT = Path(__file__).parents[2]


@pytest.fixture
def make(tmp_path):
    """A checkout with a .venv. `pretending` is code that the named Python runs before any -c."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    linked_venv(tmp_path / ".venv", ["pip"])
    (tmp_path / ".venv/old").touch()

    def make(pretending=None):
        (python := tmp_path / "other").write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -c "import sys; {pretending}; $2"\n'
        )
        python.chmod(0o700)
        named = [f"PYTHON={python}"] if pretending else []
        environment = {"PATH": os.environ["PATH"], "CC": "false"}
        command = ["make", "device", *named]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return done.stderr.decode(), (tmp_path / ".venv/old").exists()

    return make


@pytest.mark.parametrize("minor", [10, 15])
def test_a_python_without_the_tested_wheels_is_refused_at_once(make, minor):
    said, is_kept = make(f"sys.version_info = (3, {minor}, 0); sys.version = 'other'")
    assert "needs Python 3.11 to 3.14" in said and is_kept
    assert CHECK_PYTHON in (ROOT / "scripts/setup.sh").read_text()  # A device has the same rule.


@pytest.mark.parametrize(
    ("pretending", "keeps"), [(None, True), ("pass", True), ("sys.version = 'other'", False)]
)
def test_only_another_python_gets_a_new_venv(make, pretending, keeps):
    said, is_kept = make(pretending)
    assert "the compiler 'false' is missing" in said and is_kept == keeps
