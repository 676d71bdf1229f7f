"""The guest's two lasting disks: Debian, and the tools that Debian does not have."""

import shutil
from pathlib import Path

from lab import busybox_image, guest_python, layout
from lab.cache import cached
from lab.debian import root_tree
from lab.host import install_packages, run
from lab.kubernetes import kubernetes_binaries

KUBERNETES_PROGRAMS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "kubelet")

LAB_SERVICE = f"""\
[Unit]
Requires=dbus.service
After=dbus.service

[Service]
# On cgroup v2, systemd enables the cpuset controller only once some unit asks for it.
Delegate=yes
TasksMax=infinity
OOMPolicy=continue
ExecStart={layout.CHECKOUT}/lab/guest/run-tests
"""

COMMAND = """\
#!/usr/bin/python3
import sys

from cpuwarden.cli.main import main

sys.exit(main())
"""

FILES = {
    "etc/hostname": "lab\n",
    "etc/hosts": "127.0.0.1 localhost lab\n",
    "etc/machine-id": "0123456789abcdef0123456789abcdef\n",
    "etc/resolv.conf": "",
    "etc/systemd/system/lab.service": LAB_SERVICE,
    "usr/lib/python3/dist-packages/lab.pth": f"{layout.TOOLS}/site\n{layout.CHECKOUT}/src\n",
    "usr/local/bin/cpuwarden": COMMAND,
}

# Every process that systemd starts costs emulated time, at boot and at each reload.
REMOVED = (
    "etc/apt/sources.list",
    "etc/systemd/system/*.wants/*",
    "usr/lib/systemd/system-generators/*",
    "usr/lib/systemd/system/local-fs.target.wants/*",
    "usr/lib/systemd/system/sockets.target.wants/systemd-[!j]*",
    "usr/lib/systemd/system/sysinit.target.wants/*",
)


def make_disk(content: Path, disk: Path, size: str) -> None:
    """The file is sparse, so room to spare costs nothing."""
    options = ["-q", "-t", "ext4", "-O", "^has_journal", "-E", "root_owner=0:0"]
    run("/sbin/mke2fs", *options, "-d", content, disk, size)


def system_disk() -> Path:
    return cached("system", (root_tree(), FILES, REMOVED), _build_system_disk) / "disk"


def tools_disk() -> Path:
    image_recipe = Path(busybox_image.__file__).read_text()
    recipe = (kubernetes_binaries(), KUBERNETES_PROGRAMS, guest_python.site_packages(), image_recipe)
    return cached("tools", recipe, _build_tools_disk) / "disk"


def _build_system_disk(folder: Path) -> None:
    install_packages("e2fsprogs")
    root = folder / "root"
    run("cp", "--archive", root_tree(), root)
    for pattern in REMOVED:
        for path in list(root.glob(pattern)):
            path.unlink()
    for name, text in FILES.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
    for mount_point in (layout.TOOLS, layout.WORK, layout.OUT):
        (root / mount_point.relative_to("/")).mkdir()
    make_disk(root, folder / "disk", "8G")
    shutil.rmtree(root)


def _build_tools_disk(folder: Path) -> None:
    content = folder / "content"
    shutil.copytree(guest_python.site_packages(), content / "site")
    (content / "bin").mkdir()
    for program in KUBERNETES_PROGRAMS:
        shutil.copy(kubernetes_binaries() / program, content / "bin")
    busybox_image.write_archive(root_tree() / "usr/bin/busybox", content / layout.BUSYBOX_ARCHIVE.name)
    make_disk(content, folder / "disk", "1G")
    shutil.rmtree(content)
