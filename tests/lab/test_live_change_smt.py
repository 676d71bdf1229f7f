"""The SMT switch under `run`. Siblings are adjacent, and the odd CPUs go offline."""

import pytest

from tests.lab.support.live_node import SMT_CONTROL, running
from tests.lab.support.waiting import wait_for_value

pytestmark = pytest.mark.lab("numa")


def test_smt_off_and_on_moves_a_container_once(tmp_path):
    with running(tmp_path, cgroupRoot="/", cpuManagerReconcilePeriod="1h") as run:
        shared, pinned = run.start_pod("shared"), run.start_pod("pinned", 2)
        assert (pinned.cpus, shared.cpus) == ("2-3", "0-1,4-7")
        run.settle()

        SMT_CONTROL.write_text("off")
        pinned.reaches("2,4")
        shared.reaches("0,6")
        wait_for_value(lambda: str(run.status().usable), "0,2,4,6")

        SMT_CONTROL.write_text("on")
        shared.reaches("0-1,3,5-7")
        assert pinned.cpus == "2,4"
        assert len(run.moves()) == 1
        run.assert_nothing_restarted()
