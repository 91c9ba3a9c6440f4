"""Reference vectors and public puzzles, which live beside the checkout and not in it."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder `../shared`. In CI its absence is a failure, or a skip would hide it."""
    folder = Path(__file__).resolve().parents[3] / "shared"
    if not (folder / "hrm").is_dir():
        reason = f"The reference data is not at {folder / 'hrm'}."
        if "CI" in os.environ:
            pytest.fail(reason)
        pytest.skip(reason)
    return folder
