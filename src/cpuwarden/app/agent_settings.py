"""The agent's settings: those for its node's labels, or else the last ones that were in force.

A running agent keeps its settings when new ones cannot be had. They are saved so that a restart does too.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from cpuwarden.app.cluster_view import ClusterView
from cpuwarden.config import (
    KubeletSettings,
    LoadedSettings,
    beside_kubelet,
    load_agent_settings,
    restore_settings,
)
from cpuwarden.core.errors import WardenError
from cpuwarden.formats.state import SETTINGS_FILE, SavedSettings
from cpuwarden.kubelet.discovery import KubeletFinder
from cpuwarden.linux.files import load_versioned, write_atomically

log = logging.getLogger(__name__)


class AgentSettings:
    def __init__(
        self, paths: Sequence[Path], state_dir: Path, finder: KubeletFinder, api: ClusterView
    ) -> None:
        self._paths = paths
        self._config = [str(path.absolute()) for path in paths]
        self._file = state_dir / SETTINGS_FILE
        self._finder = finder
        self._api = api
        # A sync can take seconds, and the runtime's requests must not wait for it.
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._last: SavedSettings | None = None
        with suppress(WardenError, OSError):
            self._last = load_versioned(self._file, SavedSettings, SavedSettings().version, read_only=True)

    def load(self, kubelet: KubeletSettings) -> LoadedSettings:
        """From the files. Raises `LabelsUnknownError` if they have groups and the labels are not in yet."""
        options, labels = self._finder.static_options, self._api.subscribe_to_labels
        return load_agent_settings(kubelet, self._paths, remembered_options=options, labels=labels)

    def load_last(self, kubelet: KubeletSettings) -> LoadedSettings | None:
        """Our own part as it last was in force, beside the kubelet's present settings."""
        # Whoever names other files wants those, and must hear at once if they are wrong.
        if self._last is None or self._last.config != self._config:
            return None
        try:
            return beside_kubelet(kubelet, restore_settings(self._last), self._finder.static_options)
        except WardenError:
            # A later release has saved a setting that this one lacks.
            return None

    def remember(self, in_force: LoadedSettings) -> None:
        saved = SavedSettings(config=self._config, group=in_force.group, fields=dict(in_force.fields))
        if saved != self._last:
            self._last = saved
            self._writer.submit(self._write, saved)

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def _write(self, saved: SavedSettings) -> None:
        try:
            write_atomically(self._file, msgspec.json.encode(saved) + b"\n")
        except OSError as error:
            log.warning("cannot save %s: %s", self._file, error.strerror)
            # To wait for the labels after a restart is better than to go back to older settings.
            with suppress(OSError):
                self._file.unlink()
