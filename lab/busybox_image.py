"""One container image, for pause containers and workloads alike, since a guest can pull nothing."""

import hashlib
import io
import json
import tarfile
from pathlib import Path

from lab.host import run

IMAGE = "localhost/busybox:1"
PAUSE_IMAGE = "localhost/pause:1"


def write_archive(busybox: Path, archive: Path) -> None:
    """Writes the format of `docker save`, which `ctr images import` reads."""
    layer = _layer(busybox)
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["/bin/sleep", "infinity"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "Layers": ["layer.tar"], "RepoTags": [IMAGE, PAUSE_IMAGE]}]
    with tarfile.open(archive, "w") as tar:
        _add_file(tar, "layer.tar", layer)
        _add_file(tar, "config.json", json.dumps(config).encode())
        _add_file(tar, "manifest.json", json.dumps(manifest).encode())


def _layer(busybox: Path) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name in ("bin", "etc", "tmp"):
            folder = tarfile.TarInfo(name)
            folder.type, folder.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(folder)
        _add_file(tar, "bin/busybox", busybox.read_bytes())
        for command in sorted(set(run(busybox, "--list").split()) - {"busybox"}):
            link = tarfile.TarInfo(f"bin/{command}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return buffer.getvalue()


def _add_file(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), 0o755
    tar.addfile(member, io.BytesIO(content))
