import errno
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.settings import Settings
from cpuwarden.linux.irq import DEFAULT_MASK, WORKQUEUE_MASK, format_mask, irq_mask
from cpuwarden.node.enforce.irqs import IRQS_PER_PASS, IrqIsolation
from cpuwarden.node.enforce.journal import JOURNAL_FILE, UndoJournal
from tests.support.builders import F8, N16
from tests.support.fake_host import FakeInterrupts, FakeIrqbalance, boot
from tests.support.host_contract import check_interrupt_masks


class Crash(BaseException):
    pass


class Node:
    def __init__(self, folder, topology=F8, irqs=3):
        self.folder, self.topology = folder, topology
        self.file = folder / JOURNAL_FILE
        self.kernel = FakeInterrupts(str(topology.online), irqs)
        self.irqbalance = FakeIrqbalance()
        boot(folder)
        self.restart()

    def restart(self):
        self.steering = IrqIsolation(UndoJournal(self.folder, self.folder), self.kernel, self.irqbalance)

    def steer(self, exclusive):
        return self.steering.isolate(Settings(), self.topology, CpuSet.parse(exclusive))

    def hex(self, path):
        return format_mask(self.kernel.masks[path])


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_the_fake_keeps_the_kernels_rules(node):
    node.kernel.add(30, "2", managed=True)
    check_interrupt_masks(node.kernel, movable=1, unmovable=30)


def test_masks_stay_narrow_until_the_last_owner_ends(node):
    assert node.steer("2-3") == []
    assert {node.hex(path) for path in node.kernel.masks} == {"f3"}
    node.kernel.writes.clear()
    node.steer("2-3")
    assert node.kernel.writes == []
    assert node.steer("") == []
    assert {node.hex(path) for path in node.kernel.masks} == {"ff"}
    assert not node.file.exists()


def test_unmovable_interrupts_share_one_note_raise_no_condition_and_are_tried_once(node):
    for irq in range(30, 38):
        node.kernel.add(irq, "2", managed=True, handler=f"nvme0q{irq}")
    node.kernel.add(40, "5", managed=True)
    node.kernel.add(41, "0-3", managed=True)
    assert node.steer("2-3") == []
    (note,) = node.steering.limits
    assert "IRQ 30 (nvme0q30)" in note
    assert "and 2 more" in note, "40 is elsewhere, and 41 is delivered to CPU 0"
    assert node.kernel.cpus(1) == "0-1,4-7"
    node.kernel.writes.clear()
    assert (node.steer("2-3"), node.steering.limits) == ([], [note])
    assert node.kernel.writes == []
    assert (node.steer("6-7"), node.steering.limits) == ([], [])
    assert node.steering.restore() == []


def test_a_move_that_the_kernel_puts_off_is_tried_again(node):
    node.kernel.refusals[irq_mask(1)] = errno.ENOSPC
    assert "IRQ 1 (eth0)" in node.steer("2-3")[0]
    node.kernel.refusals.clear()
    assert node.steer("2-3") == []
    assert node.kernel.cpus(1) == "0-1,4-7"


def test_a_read_only_proc_gets_one_note_with_the_remedy(node):
    node.kernel.refusals = dict.fromkeys(node.kernel.masks, errno.EROFS)
    (note,) = node.steer("2-3")
    assert "writable /proc/irq" in note
    node.kernel.writes.clear()
    assert node.steer("2-3") == [note]
    assert node.kernel.writes == []


def test_an_interrupt_pinned_to_an_exclusive_cpu_stays_on_its_numa_node_and_comes_back(tmp_path):
    node = Node(tmp_path, replace(N16, isolated=CpuSet.parse("15")))
    node.kernel.add(30, "9")
    node.steer("8-9")
    assert node.kernel.cpus(30) == "10-14"
    node.steer("8-14")
    assert node.kernel.cpus(30) == "0-7"
    node.steer("1")
    assert node.kernel.cpus(30) == "9"


def test_a_mask_is_never_left_with_only_offline_cpus(node):
    node.kernel.add(30, "6-7")
    node.kernel.online = CpuSet.parse("0-6")
    node.topology = replace(F8, online=node.kernel.online)
    assert node.steer("6") == []
    assert node.kernel.cpus(30) == "0-5"


def test_the_administrators_masks_are_respected_even_if_set_later(node):
    node.kernel.masks[WORKQUEUE_MASK] = CpuSet.parse("0-2")
    node.steer("2-3")
    node.kernel.masks[irq_mask(1)] = CpuSet.parse("5")
    assert node.steer("2-3") == []
    assert (node.hex(WORKQUEUE_MASK), node.kernel.cpus(1)) == ("3", "5")
    node.kernel.masks[irq_mask(2)] = CpuSet.parse("6")
    node.steering.restore()
    assert (node.hex(WORKQUEUE_MASK), node.kernel.cpus(1), node.kernel.cpus(2)) == ("7", "5", "6")


@pytest.mark.parametrize("seen_before_release", [True, False])
def test_an_interrupt_that_inherited_our_default_gets_the_original_default(node, seen_before_release):
    node.kernel.add(30, "0-1,4-7")
    node.steer("2-3")
    node.kernel.add(31)
    node.restart()
    if seen_before_release:
        node.steer("4")
        assert node.kernel.cpus(31) == "0-3,5-7"
    node.steering.restore()
    assert (node.kernel.cpus(30), node.kernel.cpus(31)) == ("0-1,4-7", "0-7")


def test_an_interrupt_that_goes_away_is_forgotten(node):
    node.steer("2-3")
    node.kernel.remove(1)
    assert node.steer("2-3") == []
    assert irq_mask(1) not in json.loads(node.file.read_text())["sections"]["irq"]["masks"]
    node.kernel.remove(2)
    assert node.steering.restore() == []


def test_an_idle_pass_reads_a_share_of_600_interrupts_and_reaches_all_in_turn(tmp_path):
    node = Node(tmp_path, irqs=600)
    node.steer("2-3")
    node.kernel.reads.clear()
    saved = node.file.stat().st_mtime_ns
    node.steer("2-3")
    assert node.kernel.reads.total() == IRQS_PER_PASS + 2
    for _ in range(600 // IRQS_PER_PASS - 1):
        node.steer("2-3")
    assert node.kernel.reads.keys() == node.kernel.masks.keys()
    assert node.file.stat().st_mtime_ns == saved


def test_a_new_interrupt_is_moved_by_the_next_pass(tmp_path):
    node = Node(tmp_path, irqs=600)
    node.steer("2-3")
    node.kernel.add(700, "2-4")
    node.steer("2-3")
    assert node.kernel.cpus(700) == "4"


def test_one_interrupt_put_back_is_reported_and_has_all_checked(tmp_path):
    node = Node(tmp_path, irqs=600)
    node.steer("2-3")
    node.kernel.masks[irq_mask(5)] = node.kernel.masks[irq_mask(599)] = CpuSet.parse("2")
    (note,) = node.steer("2-3")
    assert "/proc/irq/5/" in note
    assert node.kernel.cpus(5) == node.kernel.cpus(599) == "0-1,4-7"


def test_irqbalance_is_told_once_per_change_and_again_when_it_restarts(node):
    node.irqbalance.pids = [70]
    for exclusive in ("2-3", "2-3", "2-5"):
        node.steer(exclusive)
    node.irqbalance.pids = [71]
    node.steer("2-5")
    node.restart()
    node.steering.restore()
    node.steering.restore()
    assert node.irqbalance.bans == [(70, "2-3"), (70, "2-5"), (71, "2-5"), (71, "")]


def test_a_busy_irqbalance_is_reported_and_told_later(node):
    node.irqbalance.pids, node.irqbalance.error = [70], errno.EAGAIN
    assert "cannot tell irqbalance" in node.steer("2-3")[0]
    assert node.hex(DEFAULT_MASK) == "f3"
    node.irqbalance.error = None
    assert node.steer("2-3") == []
    assert node.irqbalance.bans == [(70, "2-3")]


def test_nothing_is_written_while_the_originals_cannot_be_saved(node):
    draft = node.folder / ".undo.json.new"
    draft.mkdir()
    with pytest.raises(OSError, match="cannot save the original masks"):
        node.steer("2-3")
    assert node.kernel.writes == []
    draft.rmdir()
    node.steer("2-3")
    assert node.kernel.cpus(1) == "0-1,4-7"


def test_a_mask_that_cannot_be_put_back_is_kept_for_the_next_release(node):
    node.steer("2-3")
    node.kernel.refusals[irq_mask(1)] = errno.EBUSY
    assert "cannot give /proc/irq/1/smp_affinity its CPUs 0-7 back" in node.steering.restore()[0]
    node.kernel.refusals.clear()
    node.restart()
    assert node.steering.restore() == []
    assert node.kernel.cpus(1) == "0-7"


def test_originals_from_an_earlier_boot_are_dropped(node):
    node.steer("2-3")
    boot(node.folder, "second")
    node.restart()
    node.kernel.writes.clear()
    assert node.steering.restore() == []
    assert node.kernel.writes == []
    assert not node.file.exists()


cpu_lists = st.integers(1, 254).map(lambda mask: str(CpuSet(mask)))


@settings(max_examples=40, deadline=None)
@given(
    st.lists(cpu_lists, min_size=2, max_size=2), st.lists(st.tuples(cpu_lists, st.integers(0, 6)), max_size=4)
)
def test_a_crash_at_any_write_loses_no_original(tmp_path_factory, masks, steps):
    node = Node(tmp_path_factory.mktemp("node"), irqs=1)
    for irq, cpus in enumerate(masks, start=30):
        node.kernel.add(irq, cpus)
    originals = dict(node.kernel.masks)
    for exclusive, writes_before_crash in steps:
        node.kernel.writes.clear()

        def crash(path, cpus, limit=writes_before_crash):
            if len(node.kernel.writes) == limit:
                raise Crash

        node.kernel.before_write = crash
        try:
            assert node.steer(exclusive) == []
            assert all(cpus.isdisjoint(CpuSet.parse(exclusive)) for cpus in node.kernel.masks.values())
        except Crash:
            node.restart()
    node.kernel.before_write = lambda path, cpus: None
    node.restart()
    assert node.steering.restore() == []
    assert node.kernel.masks == originals
