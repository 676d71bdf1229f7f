"""Build products, kept outside the checkout so that a fresh clone finds them."""

import fcntl
import hashlib
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.host import LabError

MOUNTS = Path("/proc/self/mounts")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cpuwarden"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for a lock that all processes see, and that the kernel frees if its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(name: str, recipe: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for this recipe. The recipe's repr must hold all that matters."""
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    folder = CACHE / f"{name}-{digest}"
    # Some products embed their own path, so a mark says "complete" where a rename usually would.
    complete = folder / ".complete"
    if complete.exists():
        return folder
    with locked(CACHE / f"{name}.lock"):
        if not complete.exists():
            print(f"lab: building {folder}", flush=True)
            started = time.monotonic()
            if folder.exists():
                _discard(folder)
            folder.mkdir()
            build(folder)
            complete.touch()
            print(f"lab: built {name} in {time.monotonic() - started:.0f} s", flush=True)
    return folder


def _discard(folder: Path) -> None:
    """A build that was killed can leave the host's /dev/shm, /proc and /sys mounted inside it."""
    points = [line.split()[1].replace("\\040", " ") for line in MOUNTS.read_text().splitlines()]
    if inside := [point for point in points if Path(point).is_relative_to(folder.resolve())]:
        raise LabError(f"an interrupted build left mounts behind; run: umount {shlex.join(inside[::-1])}")
    shutil.rmtree(folder)
