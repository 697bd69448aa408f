import subprocess
import sys
from pathlib import Path

import pytest


def test_mypy_passes_the_package_and_the_examples_and_rejects_wrong_calls():
    """pyproject.toml names the files. The wrong calls are in typed_usage.py."""
    pytest.importorskip("mypy")
    done = subprocess.run([sys.executable, "-m", "mypy"], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
