"""The Kubernetes release that the tests run against, as conda-forge builds it."""

from pathlib import Path

from lab.cache import cached
from lab.host import run

PACKAGES = ("kubernetes-client=1.34.3", "kubernetes-node=1.34.3", "kubernetes-server=1.34.3")


def kubernetes_binaries() -> Path:
    """The folder of kubelet, kubectl, kube-apiserver and kube-scheduler, installed on first use."""
    return cached("kubernetes", PACKAGES, _install) / "env" / "bin"


def _install(folder: Path) -> None:
    channel = ["--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "--yes", "--quiet", "--prefix", folder / "env", *channel, *PACKAGES)
