"""Other people's files and the kubelet recordings, which live beside the checkout and not in it."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def shared_path(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"../shared/{relative} is not beside this checkout")
    return path


def shared_files(folder, pattern):
    """Parameters for a test over a folder, or one that skips and says why."""
    found = [pytest.param(path, id=path.name) for path in sorted((SHARED / folder).glob(pattern))]
    reason = f"../shared/{folder} is not beside this checkout"
    return found or [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
