"""Running and installing programs on the machine that hosts the guests."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


class LabError(Exception):
    """The lab cannot do its work. A failing test is a result, and not one of these."""


class ProgramFailed(LabError):
    def __init__(self, command: list[str], status: int, output: str) -> None:
        super().__init__(f"{shlex.join(command)} exited with {status}:\n{output}")
        self.output = output


def run(*command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Returns the standard output. All that a program said is shown only if it fails."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, cwd=cwd, env={**os.environ, **(env or {})}, stdin=subprocess.DEVNULL, capture_output=True
        )
    except FileNotFoundError as error:
        raise LabError(f"{words[0]} is not installed; docs/lab.md lists what the lab needs") from error
    if done.returncode != 0:
        said = (done.stdout + done.stderr).decode(errors="replace")[-4000:]
        raise ProgramFailed(words, done.returncode, said)
    return done.stdout.decode()


def install_packages(*packages: str) -> None:
    """Installs those of these Debian packages that the host lacks."""
    listing = run("dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n").splitlines()
    missing = [package for package in packages if f"{package} installed" not in listing]
    if missing:
        install_latest(*missing)


def install_latest(*packages: str) -> None:
    if os.geteuid() != 0:
        raise LabError(f"install these packages, or run as root: {' '.join(packages)}")
    print(f"lab: installing {' '.join(packages)}", flush=True)
    run("apt-get", "update")
    options = ["--yes", "--no-install-recommends"]
    run("apt-get", "install", *options, *packages, env={"DEBIAN_FRONTEND": "noninteractive"})
