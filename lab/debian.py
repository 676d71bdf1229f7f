"""The guest's root tree and kernels, made from Debian packages."""

import os
import shutil
from pathlib import Path

from lab.cache import cached
from lab.host import LabError, install_latest, install_packages, run

RELEASE = "trixie"
PACKAGES = (
    "busybox-static",
    "containerd",
    "containernetworking-plugins",
    "curl",
    "dbus",
    "etcd-server",
    "iproute2",
    "irqbalance",
    "kmod",
    "mount",
    "openssl",
    "procps",
    "python3",
    "runc",
    "strace",
    "systemd",
    "systemd-sysv",
    "util-linux",
)
DPKG_OPTIONS = (
    "force-unsafe-io",
    "path-exclude=/usr/share/doc/*",
    "path-exclude=/usr/share/locale/*",
    "path-exclude=/usr/share/man/*",
)

# Trixie's kernel is built without the v1 cpuset and memory controllers.
KERNEL_RELEASES = {"v1": "bookworm", "v2": "trixie"}


def root_tree() -> Path:
    return cached("debian", (RELEASE, PACKAGES, DPKG_OPTIONS), _build_root_tree) / "root"


def kernel_tree(cgroup: str) -> Path:
    """An unpacked kernel package that has this cgroup version's controllers."""
    release = KERNEL_RELEASES[cgroup]
    return cached(f"kernel-{release}", release, lambda folder: _unpack_kernel(release, folder)) / "root"


def bootstrap(release: str, target: Path, *options: str) -> None:
    """Runs mmdebstrap against the mirror that the host's apt uses."""
    if os.geteuid() != 0:
        raise LabError("building the guest needs root")
    install_packages("mmdebstrap", "debian-archive-keyring")
    # Debian 12 got these keys in an update.
    if not Path(f"/usr/share/keyrings/debian-archive-{release}-stable.gpg").exists():
        install_latest("debian-archive-keyring")
    query = ["indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    mirror = run("apt-get", *query).split()[:1]
    run("mmdebstrap", "--mode=root", "--architectures=amd64", *options, release, target, *mirror)


def _build_root_tree(folder: Path) -> None:
    options = [f"--dpkgopt={option}" for option in DPKG_OPTIONS]
    bootstrap(RELEASE, folder / "root", "--variant=apt", f"--include={','.join(PACKAGES)}", *options)


def _unpack_kernel(release: str, folder: Path) -> None:
    """Lets mmdebstrap find and verify the current kernel, and keeps only that package."""
    scratch = folder / "scratch"
    download = (
        'cd "$1" && export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" && '
        "apt-get download $(apt-cache depends linux-image-amd64 | awk '/Depends:/ {print $2}')"
    )
    bootstrap(release, scratch, "--variant=extract", "--include=base-files", f"--extract-hook={download}")
    for package in scratch.glob("linux-*.deb"):
        run("dpkg-deb", "--extract", package, folder / "root")
    shutil.rmtree(scratch)
