"""The XML of hwloc's `lstopo --of xml`, in versions 1, 2 and 3."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from cpuwarden.core.cpuset import MAX_CPU_ID, NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.topology import Topology
from cpuwarden.formats.cpu_table import (
    MAX_NODE_ID,
    CpuRow,
    Doubt,
    Part,
    UnknownSiblingsError,
    assemble,
    first_claims,
    number,
)
from cpuwarden.formats.values import odd_character, shown

_MAX_DEPTH = 64
_SAVE_AGAIN = "save the output of `lstopo --whole-system --of xml` unchanged"
_MASK_WORD = re.compile(r"(?:0x)?([0-9a-fA-F]{0,8})")
_LEVELS = {"Core": "core", "Package": "socket", "Socket": "socket", "L3Cache": "l3", "Cache3": "l3"}


def parse_lstopo(text: str, doubts: set[Doubt]) -> Topology | None:
    start = re.search(r"<topology[\s>]", text)
    if start is None or "<object" not in text:
        return None
    document = _document(text, start.start())
    machine = document.find("object")
    if machine is None:
        raise InputError("<topology> holds no <object>", remedy=_SAVE_AGAIN)
    nodes = [node for node in machine.iter("object") if node.get("type") == "NUMANode"]
    if len(nodes) > MAX_NODE_ID + 1:
        raise InputError(f"there are more than {MAX_NODE_ID + 1} NUMA nodes", remedy=_SAVE_AGAIN)
    node_of = _node_of_each(nodes)
    speed_of, atoms = _kinds(document)
    # Only version 1 has objects for offline CPUs.
    online = _mask(machine, "online_cpuset")
    rows = []
    for cpu, above in _processors(machine, {}, 0):
        if "core" not in above:
            raise UnknownSiblingsError(f"CPU {cpu} is in no Core object, so the XML")
        socket = above.get("socket", Part(None))
        if cpu in online or not online:
            rows.append(
                CpuRow(cpu, above["core"], socket, node_of.get(cpu), above.get("l3"), speed_of.get(cpu, 0))
            )
    topology = assemble(rows, offline=_mask(machine, "complete_cpuset"), nodes=map(_index, nodes))
    if topology.offline:
        doubts.add(Doubt.DISALLOWED)
    sizes = {_index(node): number(node.get("local_memory", "0"), "local_memory") for node in nodes}
    atoms &= topology.online
    return replace(
        topology,
        efficiency=atoms if atoms and atoms != topology.online else topology.efficiency,
        distances=_distances(document, list(sizes)) if sizes.keys() == topology.numa.keys() else {},
        memory_bytes=sum(sizes.values()) or None,
        numa_memory_bytes={node: size for node, size in sorted(sizes.items()) if size},
    )


def _document(text: str, start: int) -> Element:
    """The parser never sees the document type, so no entity can be declared to it."""
    if "<!ENTITY" in text:
        raise InputError("the XML declares an entity, which lstopo never does", remedy=_SAVE_AGAIN)
    body, end, _ = text[start:].rpartition("</topology>")
    if not end:
        raise InputError("the XML ends before </topology>", remedy=_SAVE_AGAIN)
    try:
        return ElementTree.fromstring(body + end)
    except ElementTree.ParseError as error:
        line = text.count("\n", 0, start) + error.position[0]
        quoted = "".join(text.split("\n")[line - 1 : line]).strip()
        problem = f"{shown(quoted)} cannot be read as XML: {error.msg.partition(':')[0]}"
        raise InputError(
            problem, remedy=odd_character(quoted) or _SAVE_AGAIN, place=f"line {line}"
        ) from error


def _processors(
    element: Element, above: Mapping[str, Part], depth: int
) -> Iterator[tuple[int, Mapping[str, Part]]]:
    """Each CPU, with the core, L3 cache and socket that hold it."""
    if depth > _MAX_DEPTH:
        raise InputError(f"objects are nested more than {_MAX_DEPTH} deep", remedy=_SAVE_AGAIN)
    kind = element.get("type", "")
    if kind == "PU":
        yield _index(element), above
    elif level := _LEVELS.get(kind + element.get("depth", "") if kind == "Cache" else kind):
        known = element.get("os_index", "").isdecimal()
        above = {**above, level: Part(element, _index(element) if known else None)}
    for child in element.findall("object"):
        yield from _processors(child, above, depth + 1)


def _node_of_each(nodes: Sequence[Element]) -> dict[int, int]:
    """A node with only memory repeats the CPUs near it. Theirs is the narrowest node, and then the lowest."""
    claims = sorted(
        ((_index(node), _mask(node)) for node in nodes), key=lambda claim: (len(claim[1]), claim[0])
    )
    return first_claims(CpuSet.union(cpus for _, cpus in claims), claims)


def _kinds(document: Element) -> tuple[dict[int, int], CpuSet]:
    """How fast each CPU is, and which are Intel's efficiency cores."""
    speed_of: dict[int, int] = {}
    atoms = claimed = NO_CPUS
    for kind in document.findall("cpukind"):
        facts = {info.get("name"): info.get("value", "") for info in kind.findall("info")}
        cpus = _mask(kind) - claimed
        claimed |= cpus
        speed = facts.get("LinuxCapacity") or facts.get("FrequencyMaxMHz") or "0"
        speed_of |= dict.fromkeys(cpus, number(speed, "the speed of a cpukind"))
        if facts.get("CoreType") in ("IntelAtom", "IntelLowPower"):
            atoms |= cpus
    return speed_of, atoms


def _distances(document: Element, nodes: list[int]) -> dict[int, dict[int, int]]:
    """The kernel's table, if it covers every node. Version 1 has multiples of a base, in the nodes' order."""
    ids = nodes
    values: list[int] = []
    for table in document.findall("distances2[@type='NUMANode'][@indexing='os']"):
        if table.get("name", "NUMALatency") == "NUMALatency" and not values:
            ids, values = (
                [
                    number(word, "a distance")
                    for part in table.findall(tag)
                    for word in (part.text or "").split()
                ]
                for tag in ("indexes", "u64values")
            )
    if (old := document.find("object/distances")) is not None:
        try:
            base = float(old.get("latency_base", "1"))
            values = [round(base * float(entry.get("value", ""))) for entry in old]
        except (ValueError, OverflowError) as error:
            raise InputError("a distance is not a number", remedy=_SAVE_AGAIN) from error
    if sorted(ids) != sorted(nodes) or len(values) != len(ids) ** 2:
        return {}
    order = sorted(enumerate(ids), key=lambda entry: entry[1])
    return {node: {other: values[row * len(ids) + column] for column, other in order} for row, node in order}


def _index(element: Element) -> int:
    return number(element.get("os_index", ""), f"the os_index of a {element.get('type')}")


def _mask(element: Element, name: str = "cpuset") -> CpuSet:
    """Words of 32 bits with commas between them; an empty word is zero."""
    text = element.get(name, "")
    words = [_MASK_WORD.fullmatch(word.strip()) for word in text.split(",", (MAX_CPU_ID + 1) // 32 - 1)]
    if not all(words):
        raise InputError(
            f"{name} is {text[:40]!r}, not a mask of CPUs up to {MAX_CPU_ID}", remedy=_SAVE_AGAIN
        )
    return CpuSet(int("".join(word[1].zfill(8) for word in words if word), 16))
