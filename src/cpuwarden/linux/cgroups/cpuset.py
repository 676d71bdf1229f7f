"""Reading and writing the cpusets of a cgroup tree."""

import errno
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import lru_cache
from typing import cast

from cpuwarden.core.cgroups.desired import Cgroup
from cpuwarden.core.cgroups.names import ancestors, is_within
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.linux.cgroups.fs import VANISHED, Cgroups, Hierarchy, unless_vanished

MOST_CGROUPS = 10_000
"""A walk reads no more than this many, since a workload can make any number inside its own."""

# Nearly every cgroup on a node has one of a handful of values.
_parse = lru_cache(maxsize=1024)(CpuSet.parse)
_render = lru_cache(maxsize=1024)(lambda mask: str(CpuSet(mask)))


def read_cgroup(cgroups: Cgroups, path: str, parent: Cgroup | None = None) -> Cgroup | None:
    """None when it is gone, or on v2 when its parent does not hand the controller down."""
    try:
        configured = _parse(cgroups.cpuset.read(path, "cpuset.cpus"))
        # Most cgroups only follow their parent: on v1 as a copy of it, and on v2 by being empty.
        if parent and configured == (parent.effective if cgroups.version == 1 else NO_CPUS):
            effective = parent.effective
        else:
            effective = _parse(cgroups.cpuset.read(path, cgroups.effective_cpus_file))
    except OSError as error:
        # Where the file is missing, a workload can give its name to a child cgroup.
        if error.errno in (*VANISHED, errno.EISDIR):
            return None
        raise
    return Cgroup(path, configured, effective, [])


def effective_cpus(cgroups: Cgroups, path: str) -> CpuSet | None:
    """What a task in `path` may run on, going by its nearest ancestor that has a cpuset."""
    for candidate in (path, *ancestors(path)):
        with unless_vanished():
            return _parse(cgroups.cpuset.read(candidate, cgroups.effective_cpus_file))
    return None


def read_cpus(cgroups: Cgroups, path: str, name: str = "cpuset.cpus") -> CpuSet:
    """Empty where the cgroup or the file is missing."""
    with unless_vanished():
        return _parse(cgroups.cpuset.read(path, name))
    return NO_CPUS


def partitioned_cpus(cgroups: Cgroups, path: str) -> CpuSet:
    """The CPUs set aside for partitions beneath `path`. They leave the effective cpusets above those."""
    # The file came with Linux 6.7.
    return read_cpus(cgroups, path, "cpuset.cpus.exclusive.effective") if cgroups.version == 2 else NO_CPUS


def read_tree(
    cgroups: Cgroups,
    top: str,
    descend: Callable[[str], bool] = lambda _: True,
    listings: dict[str, list[str]] | None = None,
) -> Cgroup | None:
    steps = walk_tree(cgroups, top, lambda it: descend(it.path), {} if listings is None else listings)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return cast(Cgroup | None, end.value)


def walk_tree(
    cgroups: Cgroups, top: str, descend: Callable[[Cgroup], bool], listings: dict[str, list[str]]
) -> Generator[None, None, Cgroup | None]:
    """Read `top` and what is beneath it, yielding after each cgroup. Those that vanish are left out.

    `listings` remembers each cgroup's children for the next call, which then lists fewer folders.
    """
    tree = _read_or_inherit(cgroups, top, None)
    # Level by level, so that it is the workloads' own cgroups that are left out past the limit.
    pending, room = deque([tree] if tree else []), MOST_CGROUPS
    while pending:
        parent = pending.popleft()
        if not descend(parent):
            continue
        yield
        try:
            count = cgroups.cpuset.count_children(parent.path)
            known = listings.get(parent.path, [])
            if count > room or not (count or known):
                continue
            # If it has as many children as before, and all of those are still there, it has no others.
            if count == len(known):
                yield from _read_children(cgroups, parent, known)
            if not count == len(known) == len(parent.children):
                paths = listings[parent.path] = cgroups.cpuset.children(parent.path)
                _forget(listings, set(known).difference(paths))
                yield from _read_children(cgroups, parent, paths)
        except OSError as error:
            if error.errno not in (*VANISHED, errno.ENAMETOOLONG):
                raise
        room -= len(parent.children)
        pending.extend(parent.children)
    return tree


def _read_children(cgroups: Cgroups, parent: Cgroup, paths: list[str]) -> Iterator[None]:
    parent.children = []
    for path in paths:
        if child := _read_or_inherit(cgroups, path, parent):
            parent.children.append(child)
        yield


def _forget(listings: dict[str, list[str]], gone: set[str]) -> None:
    while gone:
        gone.update(listings.pop(gone.pop(), ()))


def _read_or_inherit(cgroups: Cgroups, path: str, parent: Cgroup | None) -> Cgroup | None:
    try:
        cgroup = read_cgroup(cgroups, path, parent)
    except OSError as error:
        # A workload can nest its own cgroups past PATH_MAX; that must not blind us to the others.
        if error.errno != errno.ENAMETOOLONG:
            raise
        return None
    if cgroup is not None or cgroups.version == 1 or not cgroups.cpuset.exists(path):
        return cgroup
    inherited = parent.effective if parent else effective_cpus(cgroups, path)
    return Cgroup(path, NO_CPUS, inherited or NO_CPUS, [])


def write_cpus(cgroups: Cgroups, path: str, cpus: CpuSet, *, top: str) -> None:
    """Write `cpuset.cpus`; on v2, first hand the controller down from `top` if the file is missing."""
    try:
        cgroups.cpuset.write(path, "cpuset.cpus", _render(cpus.mask))
    except FileNotFoundError:
        if cgroups.version == 1 or not cgroups.cpuset.exists(path):
            raise
        for parent in reversed([above for above in ancestors(path) if is_within(above, top)]):
            cgroups.cpuset.write(parent, "cgroup.subtree_control", "+cpuset")
        cgroups.cpuset.write(path, "cpuset.cpus", _render(cpus.mask))


def return_stray_tasks(cgroups: Cgroups, paths: Iterable[str]) -> int:
    """Put back the tasks that v1 moved up when a cpuset lost its last CPU, and count them.

    The kernel moves them in the cpuset hierarchy alone, so the cpu hierarchy still shows their home.
    """
    witness = cgroups.hierarchies.get("cpu")
    if cgroups.version == 2 or witness is None:
        return 0
    returned = 0
    for path in paths:
        at_home = _tasks(witness, path)
        if not at_home:
            continue
        above = set().union(*(_tasks(cgroups.cpuset, parent) for parent in ancestors(path)))
        for task in sorted(at_home & above):
            try:
                cgroups.cpuset.write(path, "tasks", task)
                returned += 1
            except OSError as error:
                if error.errno not in (*VANISHED, errno.ESRCH):
                    raise
    return returned


def _tasks(hierarchy: Hierarchy, path: str) -> set[str]:
    with unless_vanished():
        return set(hierarchy.read(path, "tasks").split())
    return set()
