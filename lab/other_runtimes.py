"""The container runtimes that Debian's stable release does not install by default, unpacked."""

from pathlib import Path

from lab import debian
from lab.cache import cached

# By `Guest.runtime`. Debian's next release has containerd 2, built for a C library no newer than the guest's.
PACKAGES = {
    "containerd2": (debian.NEXT_RELEASE, "containerd runc"),
    "crun": (debian.RELEASE, "crun libyajl2"),
}


def build() -> Path:
    def unpack(folder: Path) -> None:
        for runtime, (release, packages) in PACKAGES.items():
            debian.unpack(release, packages, folder / runtime)

    return cached("other-runtimes", PACKAGES, unpack)
