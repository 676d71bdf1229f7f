"""The manual keeps up with the product. Settings and findings are checked beside their own tests."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import click
import pytest

from cpuwarden.cli.main import cpuwarden
from cpuwarden.cli.views import status_text
from cpuwarden.core.annotations import KEYS
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.notices import ConditionId, NoticeKind
from cpuwarden.core.pods import Qos
from cpuwarden.core.settings import CpuPolicy
from cpuwarden.formats.status import ContainerStatus, Status
from cpuwarden.machine.load import load_machine
from cpuwarden.node.events import Counters
from cpuwarden.node.serve.metrics import Metrics
from tests.support.agent_node import agent_node, synchronous
from tests.support.fake_kubelet import FakeKubelet
from tests.support.fake_node import FakeNode

CHECKOUT = Path(__file__).resolve().parents[1]
PAGES = [
    *(CHECKOUT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
    *sorted((CHECKOUT / "docs").glob("*.md")),
]
CONTEXT = click.Context(cpuwarden)
COMMANDS = cpuwarden.list_commands(CONTEXT)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def doc(name):
    return (CHECKOUT / "docs" / name).read_text()


def example_commands(page):
    """The arguments of each `cpuwarden` command in the page's code blocks."""
    for block in re.findall(r"^ *```(?:sh|console)\n(.*?)```", page.read_text(), re.MULTILINE | re.DOTALL):
        for line in re.findall(
            r"(?:^|[ /])cpuwarden ((?:\w+)[^|>#;&\n]*)", block.replace("\\\n", ""), re.MULTILINE
        ):
            if line.split()[0] in COMMANDS:
                yield shlex.split(line)


def flags(command):
    return {flag for option in cpuwarden.get_command(CONTEXT, command).params for flag in option.opts}


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@each_page
def test_examples_use_flags_that_exist(page):
    for command, *arguments in example_commands(page):
        given = {word.partition("=")[0] for word in arguments if re.match(r"--?[a-z]", word)}
        assert given <= flags(command) | {"--help"}


def test_the_examples_that_need_no_node_and_no_file_of_the_readers_run():
    def is_self_contained(arguments):
        files = [word for word in arguments if re.search(r"\.\w+$|/|^-$", word)]
        return arguments[0] in ("topology", "plan") and all((CHECKOUT / file).exists() for file in files)

    examples = {tuple(it) for page in PAGES for it in example_commands(page) if is_self_contained(it)}
    assert len(examples) >= 2
    for arguments in sorted(examples):
        command = [sys.executable, "-m", "cpuwarden", *arguments]
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
        assert done.returncode in (0, 1) and done.stdout, (arguments, done.stderr)


def test_the_quick_starts_status_is_what_a_guarded_node_prints(monkeypatch, capsys):
    @synchronous
    async def print_status():
        async with agent_node(static=True) as node:
            own = await node.kubelet.run_pod("cpuwarden-agent-pf8nh", Qos.BURSTABLE, namespace="cpuwarden")
            await node.kubelet.run(own, "agent")
            await node.kubelet.launch("web", Qos.BEST_EFFORT)
            await node.kubelet.launch("db", cpu=2)
            await node.settle()
            monkeypatch.setattr(status_text, "read_topology", lambda tree: load_machine("cores=8").topology)
            status_text.print_status(node.status())

    print_status()
    shown = re.search(r"```text\n(socket.*?)```", doc("quickstart.md"), re.DOTALL)[1]
    assert capsys.readouterr().out.split() == shown.split()


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"{page.relative_to(CHECKOUT)})" not in readme] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_documented(command):
    manual = "".join(page.read_text() for page in PAGES)
    long_flags = {flag for flag in flags(command) if flag.startswith("--")} - {"--output"}
    assert [flag for flag in long_flags if flag not in manual] == []


def test_every_annotation_and_its_values_are_documented():
    rows = doc("annotations.md")
    for values, key in KEYS.items():
        assert f"`{key}`" in rows
        assert [value for value in values if f"`{value}`" not in rows] == []


def test_every_status_key_is_documented():
    keys = (*Status.__struct_fields__, *ContainerStatus.__struct_fields__)
    assert [key for key in keys if not re.search(rf"[`.]{key}(`|\[)", doc("commands.md"))] == []


def test_every_metric_is_documented_and_no_other(tmp_path):
    scraped = Metrics(Counters(), lambda: (FakeNode(tmp_path).manager.snapshot, [])).render().decode()
    offered = set(re.findall(r"^# TYPE (cpuwarden_\w+)", scraped, re.MULTILINE))
    assert offered == set(re.findall(r"`(cpuwarden_\w+)`", doc("metrics.md")))


def test_every_condition_and_event_has_a_full_row_and_no_other():
    rows = re.findall(r"^\| `([\w-]+)` \| [^|]+ \|$", doc("troubleshooting.md"), re.MULTILINE)
    assert sorted(rows) == sorted([*ConditionId, *NoticeKind])


def documented_stacks(mode):
    """The stack at the end of each line of the architecture page's tree, without another mode's branch."""
    tree = re.search(r"## One pod's way.*?```text\n(.*?)```", doc("architecture.md"), re.DOTALL)[1]
    branch = []
    for line in tree.splitlines():
        calls, _, remark = line.partition("# ")
        file, *functions = calls.split()
        applies = not remark.endswith(" mode") or remark == f"{mode} mode"
        branch[(len(line) - len(line.lstrip())) // 2 :] = [(applies, [(file, it) for it in functions])]
        if all(applies for applies, _ in branch):
            yield [frame for _, frames in branch for frame in frames]


def named_frames(frame):
    """The product's own, outermost first. Lambdas and comprehensions have no name to give."""
    frames = []
    while frame:
        _, ours, file = frame.f_code.co_filename.rpartition("/src/cpuwarden/")
        if ours and not frame.f_code.co_name.startswith("<"):
            frames.append((file, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


@pytest.mark.parametrize("mode", ["guard", "manage"])
@synchronous
async def test_one_pods_way_is_the_real_call_stack_in_order(mode):
    documented, traced = list(documented_stacks(mode)), []
    functions = {stack[-1][1] for stack in documented}

    def trace(frame, event, _):
        if event == "call" and frame.f_code.co_name in functions:
            frames = named_frames(frame)
            if (top := documented[0][0]) in frames:
                traced.append(frames[frames.index(top) :])

    async with agent_node(started=False) as node:
        kubelet = node.runtime
        if mode == "guard":
            node.kubelet_settings = replace(node.kubelet_settings, policy=CpuPolicy.STATIC)
            kubelet = FakeKubelet(node.runtime, node.checkpoint_file, node.topology, CpuSet.of([0]))
        await node.start_agent()
        await kubelet.launch("web", Qos.BURSTABLE, 0.1)
        # Otherwise a pass between the requests may have done the first one's work.
        node.manager.reconcile = lambda **_: None
        sys.setprofile(trace)
        try:
            await kubelet.launch("db", cpu=2)
        finally:
            sys.setprofile(None)
        assert node.status().mode == mode

    assert len(documented) > 20
    remaining = iter(traced)
    for stack in documented:
        assert stack in remaining, f"never reached, or out of order: {stack}"
