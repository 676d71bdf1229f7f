"""This node's pods and labels from the API server, with the agent's credentials or else the kubelet's."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from cpuwarden.config import KubeletSettings, LabelsUnknownError
from cpuwarden.core.pods import Pod
from cpuwarden.linux.filetree import under_root

if TYPE_CHECKING:
    from cpuwarden.cluster.link import ClusterLink

# An API server that has not answered by then may be down for long, and pods cannot wait for it.
_LIST_DUE_S = 60.0


class ClusterView:
    def __init__(self, link: "ClusterLink | None") -> None:
        self.link = link
        self.wants_labels = False
        self._due_until = time.monotonic() + _LIST_DUE_S

    @property
    def due(self) -> bool:
        return self.link is not None and not self.link.listed.is_set() and time.monotonic() < self._due_until

    def pod(self, uid: str) -> Pod | None:
        return self.link.pod(uid) if self.link else None

    def subscribe_to_labels(self) -> Mapping[str, str]:
        """Have the Node watched from now on. Raises `LabelsUnknownError` until its labels have arrived."""
        self.wants_labels = True
        if self.link is None:
            problem = "the settings have nodeGroups, and there are no credentials to read this node's labels"
            raise LabelsUnknownError(problem, remedy="give --kubeconfig and --node-name")
        self.link.watch_labels()
        if self.link.labels is None:
            raise LabelsUnknownError(
                "the settings have nodeGroups, and the API server has not told this node's labels",
                remedy="check the node's name, and the right to list and watch nodes",
            )
        return self.link.labels

    def borrow_credentials(self, kubelet: KubeletSettings, host_root: Path) -> "ClusterLink | None":
        """The new link, if there was none. A kubelet that is joining its cluster has no kubeconfig yet."""
        path = under_root(host_root, kubelet.kubeconfig) if kubelet.kubeconfig and not self.link else None
        if path is None or not path.is_file():
            return None
        # The client costs memory that a node without an API server need not pay.
        from cpuwarden.cluster.link import connect

        self.link = connect(kubelet.node_name, path, pods_only=True)
        self._due_until = time.monotonic() + _LIST_DUE_S
        if self.link and self.wants_labels:
            self.link.watch_labels()
        return self.link
