"""The source of the oldest release that a node can be upgraded from."""

from pathlib import Path

from lab import guest_python
from lab.cache import cached
from lab.host import CHECKOUT, LabError, ProgramFailed, run

COMMIT = "821fabcaa91673bebe63ff38147e1def5a408d6d"


def build() -> Path:
    return cached("first-release", (COMMIT, guest_python.version()), _extract)


def _extract(folder: Path) -> None:
    archive = folder / "source.tar"
    try:
        run("git", "archive", f"--output={archive}", COMMIT, "src", cwd=CHECKOUT)
    except ProgramFailed as error:
        raise LabError(f"the upgrade test needs commit {COMMIT}; run: git fetch --unshallow") from error
    run("tar", "--extract", f"--file={archive}", cwd=folder)
    archive.unlink()
    guest_python.precompile(folder / "src")
