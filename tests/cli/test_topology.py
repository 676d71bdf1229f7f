"""`cpuwarden topology`, and the map and picture that other commands share."""

import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from rich.console import Console

from cpuwarden.cli.main import cpuwarden
from cpuwarden.cli.views.layout import Owners
from cpuwarden.cli.views.map import CpuMap
from cpuwarden.cli.views.svg import render_svg
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.machine.shape import parse_shape

cpus = CpuSet.parse
HOSTILE = "[bold]<script>&\x1b[2J"


def topology(*arguments, stdin=None):
    return CliRunner().invoke(cpuwarden, ["topology", *arguments], input=stdin)


def drawn(machine, owners):
    console = Console(file=io.StringIO(), width=80)
    console.print(CpuMap(machine, owners))
    return console.file.getvalue()


def test_json_lists_the_partitions():
    document = json.loads(topology("--machine", "sockets=2,cores=1,threads=2", "-o", "json").stdout)
    assert document["cores"] == document["sockets"] == document["l3"] == ["0,2", "1,3"]
    assert (document["online"], document["offline"], document["numa"]) == (
        "0-3",
        "",
        {"0": "0,2", "1": "1,3"},
    )


def test_cadvisor_output_can_be_piped_back_in():
    shape = ("--machine", "sockets=2,cores=4,threads=2,numa=4")
    piped = topology("--machine", "-", stdin=topology(*shape, "-o", "cadvisor").stdout)
    assert piped.stdout == topology(*shape).stdout
    assert piped.stdout.startswith("16 CPUs, 8 cores, 2 sockets, 4 NUMA nodes")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "no such file"), ("", "does not describe a machine"), ("Thread(s) per core: 2", "lscpu -e")],
)
def test_a_file_that_is_no_machine_is_named_with_a_remedy(tmp_path, content, cause):
    path = tmp_path / "node.txt"
    if content is not None:
        path.write_text(content)
    result = topology("--machine", str(path))
    assert result.exit_code == 2
    assert str(path) in result.stderr and cause in result.stderr


@pytest.mark.parametrize("arguments", [("topology",), ("doctor",), ("plan", "-")])
def test_json_output_loads_none_of_the_agents_libraries(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "cpuwarden", *arguments, "--machine", "cores=2"]
    pod = "kind: Pod\nmetadata: {name: a}\nspec: {containers: [{name: a}]}"
    done = subprocess.run([*command, "-o", "json"], input=pod, capture_output=True, text=True)
    assert json.loads(done.stdout)
    assert not re.search(r"\| +(rich|asyncio|google.protobuf|prometheus_client)$", done.stderr, re.MULTILINE)


def test_a_long_list_in_a_legend_breaks_only_after_a_comma():
    machine, pool = parse_shape("cores=256"), CpuSet.of(cpu for cpu in range(256) if cpu % 3)
    legend = drawn(machine, Owners(shared=pool)).partition("shared pool")[2].partition("u  not usable")[0]
    picture = ElementTree.fromstring(render_svg(machine, Owners(shared=pool), "title"))
    texts = "\n".join(text.text or "" for text in picture.iterfind(".//{*}text"))
    for lines in (legend.split(), texts.partition("shared pool:")[2].partition("not usable")[0].split()):
        assert len(lines) > 1
        assert all(line.endswith(",") for line in lines[:-1])
        assert "".join(lines) == str(pool)


def test_the_map_tells_every_use_apart_without_colour():
    machine = replace(parse_shape("cores=4,threads=2"), isolated=cpus("3"), offline=cpus("8"))
    owners = Owners(cpus("0"), cpus("0,4,6"), {"default/db": cpus("1,5")})
    assert [line.rstrip() for line in drawn(machine, owners).splitlines()] == [
        "socket node L3  CPUs (each column is a core)",
        "     0    0  0  0r 1A 2u 3i",
        "                4. 5A 6. 7u",
        "",
        "A  default/db   1,5",
        "r  reserved     0",
        ".  shared pool  0,4,6",
        "i  isolated     3",
        "u  not usable   2,7",
        "x  offline      8",
    ]


@pytest.mark.parametrize(
    "shape", ["cores=2", "sockets=2,cores=128,threads=2", "sockets=4,cores=16,threads=8,l3=32"]
)
def test_every_cpu_is_drawn_once_and_the_map_fits_80_columns(shape):
    machine = parse_shape(shape)
    owners = Owners(
        exclusive={f"pod{cpu}": CpuSet.of([cpu]) for cpu in machine.online}, load={0: 1.0, 1: 0.0}
    )
    text = drawn(machine, owners)
    assert max(map(len, text.splitlines())) <= 80
    assert sorted(map(int, re.findall(r" (\d+)[A-Z]+", text))) == list(machine.online)
    assert re.search(r" 0A ?█ +1B ?▁", text)
    tips = re.findall(r"<title>CPU (\d+): pod\1</title>", render_svg(machine, owners, "node"))
    assert sorted(map(int, tips)) == list(machine.online)


def test_names_stay_text_in_the_map_and_the_picture():
    machine, owners = parse_shape("cores=2"), Owners(exclusive={HOSTILE: cpus("1")})
    shown = r"[bold]<script>&\x1b[2J"
    assert shown in drawn(machine, owners)
    picture = ElementTree.fromstring(render_svg(machine, owners, HOSTILE))
    assert {shown, f"{shown}: 1"} <= set(picture.itertext())
