"""Which tests run in which boot."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from lab import guest_python
from lab.guests import Guest
from lab.host import CHECKOUT, LabError, ProgramFailed

# Stopping at tests/lab leaves out tests/conftest.py, whose imports take seconds under emulation.
PYTEST_OPTIONS = ("-m", "lab or not lab", "--confcutdir=tests/lab", "-p", "no:cacheprovider")


@dataclass(frozen=True)
class Case:
    """One test in one guest."""

    test: str
    guest: Guest
    full: bool = False
    alone: bool = False
    needs: Sequence[str] = ()
    after_reboot: bool = False


@dataclass
class Boot:
    name: str
    guest: Guest
    alone: bool
    tests: list[str] = field(default_factory=list)
    reboot_at: int | None = None
    """How many of the tests run before the guest reboots, if it does."""


def collect(checkout: Path, paths: Sequence[str], keywords: str) -> list[Case]:
    """Uses the guest's interpreter, which also leaves pytest's rewritten bytecode ready for the guest."""
    listing = checkout / "listing.json"
    options = [*PYTEST_OPTIONS, "--collect-only", "-qq", "-p", "lab.collecting", f"--lab-listing={listing}"]
    python_path = (guest_python.site_packages(), checkout / "src")
    chosen = ["-k", keywords, *(path.removeprefix(f"{CHECKOUT}/") for path in paths)]
    try:
        guest_python.run_python("-m", "pytest", *options, *chosen, path=python_path, cwd=checkout)
    except ProgramFailed as error:
        raise LabError(f"pytest collected nothing to run:\n{error.output.strip()}") from error
    entries = json.loads(listing.read_text())
    return [Case(**{**entry, "guest": Guest.from_json(entry["guest"])}) for entry in entries]


def select(cases: Sequence[Case], guests: Sequence[str], *, full: bool) -> list[Case]:
    cases = [case for case in cases if full or not case.full]
    known = sorted({case.guest.name for case in cases})
    hint = f"these tests run in: {', '.join(known) or 'no guest'}" + ("" if full else "; --full may add more")
    for name in guests:
        if name not in known:
            raise LabError(f"no test asks for the guest {name}; {hint}")
    if not cases:
        raise LabError(f"no test was chosen; {hint}")
    return [case for case in cases if not guests or case.guest.name in guests]


def group(cases: Iterable[Case]) -> list[Boot]:
    """One boot for each guest, and one more for each module that wants a guest to itself."""
    boots: dict[str, Boot] = {}
    for case in cases:
        name = case.guest.name
        if case.alone:
            name += "." + PurePath(case.test.partition("::")[0]).stem.removeprefix("test_")
        boot = boots.setdefault(name, Boot(name, case.guest, case.alone))
        if case.after_reboot:
            if not boot.tests or boot.reboot_at:
                raise LabError(f"{case.test} asks for a reboot, which comes once and after an earlier test")
            boot.reboot_at = len(boot.tests)
        boot.tests.append(case.test)
    # Long boots go first, so that no core idles at the end. Those that are alone start a kubelet.
    return sorted(boots.values(), key=lambda boot: (not boot.alone, -len(boot.tests)))
