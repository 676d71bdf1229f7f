"""The guest's interpreter and packages, also run on the host for what emulation would make slow."""

import os
import sys
import tomllib
from pathlib import Path

from lab.cache import cached
from lab.debian import root_tree
from lab.host import CHECKOUT, run

TEST_PACKAGES = ("hypothesis", "pytest")
WHEEL_PLATFORMS = ("manylinux_2_34_x86_64", "manylinux_2_28_x86_64", "manylinux2014_x86_64")
PINS = CHECKOUT / "requirements.txt"


def version() -> str:
    return os.readlink(root_tree() / "usr/bin/python3").removeprefix("python")


def run_python(*arguments: str | Path, path: tuple[Path, ...] = (), cwd: Path | None = None) -> str:
    """Starts it through the guest's own dynamic loader, since the host's C library may be older."""
    root = root_tree()
    libraries = root / "usr/lib/x86_64-linux-gnu"
    loader: list[str | Path] = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    env = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONHOME": str(root / "usr"),
        "PYTHONNOUSERSITE": "1",
        "PYTHONPATH": os.pathsep.join(map(str, path)),
    }
    return run(*loader, root / f"usr/bin/python{version()}", *arguments, cwd=cwd, env=env)


def precompile(*folders: Path) -> None:
    # Unchecked bytecode stays valid whatever a copy does to the sources' times.
    run_python("-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", *folders)


def site_packages() -> Path:
    """The product's dependencies and the test tools, at the versions that the project pins."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *TEST_PACKAGES]
    recipe = (version(), wanted, PINS.read_text())
    return cached("python", recipe, lambda folder: _install(wanted, folder / "site")) / "site"


def _install(wanted: list[str], target: Path) -> None:
    options = [f"--target={target}", f"--constraint={PINS}", f"--python-version={version()}"]
    options += ["--only-binary=:all:", "--no-compile", *(f"--platform={name}" for name in WHEEL_PLATFORMS)]
    run(sys.executable, "-m", "pip", "install", *options, *wanted)
    precompile(target)
