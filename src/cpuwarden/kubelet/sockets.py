"""Where the kubelet and its runtime listen."""

from pathlib import Path

from cpuwarden.linux.filetree import under_root

_NRI = "/var/run/nri/nri.sock"
_CRI_DEFAULTS = (
    "/run/containerd/containerd.sock",
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/run/crio/crio.sock",
)


def find_nri_socket(root: Path) -> Path:
    return under_root(root, _NRI)


def find_cri_socket(endpoint: str | None, root: Path) -> Path:
    """The kubelet's `containerRuntimeEndpoint`, or else the first well-known socket that exists.

    A named endpoint is never passed over: any other socket belongs to a runtime that the kubelet does
    not use, and which would report a node with no pods.
    """
    if endpoint:
        return under_root(root, endpoint.removeprefix("unix://"))
    candidates = [under_root(root, path) for path in _CRI_DEFAULTS]
    return next((path for path in candidates if path.is_socket()), candidates[0])


def find_pod_resources_socket(kubelet_root_dir: str, root: Path) -> Path:
    return under_root(root, f"{kubelet_root_dir}/pod-resources/kubelet.sock")
