"""What a node tells the log, and the pod's Events, about one container."""

from dataclasses import dataclass
from enum import StrEnum

from cpuwarden.core.pods import Pod


class NoticeKind(StrEnum):
    GRANTED = "CPUsGranted"
    REFUSED = "CPUsRefused"
    MOVED = "CPUsMoved"
    DEGRADED = "CPUsDegraded"


@dataclass(frozen=True, slots=True)
class Notice:
    kind: NoticeKind
    pod: Pod
    container: str | None
    message: str

    @property
    def warning(self) -> bool:
        return self.kind in (NoticeKind.REFUSED, NoticeKind.DEGRADED)
