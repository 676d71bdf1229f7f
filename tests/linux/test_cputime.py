"""The kernel's counters of CPU time."""

from dataclasses import replace

import pytest

from cpuwarden.linux.cputime import STAT_UNIT_S, read_cpu_times
from cpuwarden.linux.filetree import FolderTree


def test_a_cpus_load_is_the_share_of_time_that_was_not_idle_waiting_or_stolen(tmp_path):
    def times(ticks, *lines):
        (tmp_path / "proc").mkdir(exist_ok=True)
        (tmp_path / "proc/stat").write_text("\n".join(lines))
        return replace(read_cpu_times(FolderTree(tmp_path)), at=ticks * STAT_UNIT_S)

    before = times(0, *(f"cpu{cpu} 0 0 0 0 0 0 0 0 0 0" for cpu in range(3)))
    after = times(
        100, "cpu0 20 0 5 50 15 0 0 10 0 0", "cpu1 0 0 0 101 0 0 0 0 0 0", "cpu3 9 0 0 0 0 0 0 0 0 0"
    )
    assert after.load_since(before) == {0: pytest.approx(0.25), 1: 0}
