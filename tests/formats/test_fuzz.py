"""Whatever a file holds, a reader answers with a value or with an InputError."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuwarden.config import load_settings
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.plan import make_plan
from cpuwarden.core.pools import derive_pools
from cpuwarden.core.settings import Settings
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.inputs import decode_text
from cpuwarden.formats.units import parse_bytes, parse_millicpu, parse_nanoseconds
from cpuwarden.formats.workloads import read_pod_stream
from cpuwarden.kubelet.checkpoint import parse_checkpoint, render_checkpoint
from cpuwarden.machine.shape import parse_shape
from tests.config.test_settings import EVERY_SETTING, KUBELET, WARDEN
from tests.support.mutations import damaged

MACHINE = parse_shape("sockets=2,cores=4,threads=2")

PODS = """
kind: List
items:
- kind: Deployment
  metadata: {name: web, namespace: shop, uid: d1, ownerReferences: [{uid: x}]}
  spec:
    replicas: 2
    template:
      metadata: {annotations: {cpuwarden/smt: spread}}
      spec:
        priorityClassName: gold
        overhead: {cpu: 10m}
        resources: {limits: {cpu: 8}}
        initContainers: [{name: side, restartPolicy: Always, resources: &two {limits: {cpu: 2, memory: 1Gi}}}]
        containers: [{name: app, resources: {<<: *two, requests: {cpu: 2}}}]
- {kind: PriorityClass, metadata: {name: gold}, value: 7, globalDefault: true}
- type: ADDED
  object: {kind: Pod, metadata: {name: a}, spec: {priority: 1, containers: [{name: c, resources: *two}]}}
- {type: MODIFIED, object: {kind: Pod, metadata: {name: a}, status: {phase: Failed, reason: Evicted}}}
"""
STATE = '{"policyName":"static","defaultCpuSet":"0,4-15","entries":{"u":{"a":"1-3","b":"1"}},"checksum":7}'
CONFIG_MAP = "kind: ConfigMap\ndata:\n  k: |\n    kind: KubeletConfiguration\n    maxPods: 3\n"
FLAGS = 'A="--config=/k --max-pods 3 --kube-reserved=cpu=1 --eviction-hard=memory.available<5%" \\\n --v=2'
UNIT = '[Service]\nEnvironment="A=--feature-gates=X=true"\nEnvironmentFile=-/e\nExecStart=/k $A --config=${A}'
SCRIPT = 'P=static\nA="--reserved-memory=0:memory=1Gi"\n/bin/kubelet $A \\\n --cpu-manager-policy=${P} >log'
K3S = "k3s server --kubelet-arg cpu-manager-policy=static \\\n '--kubelet-arg=kube-reserved+=cpu=1'"
MEMORY = "memoryManagerPolicy: Static\nreservedMemory: [{limits: {memory: 1}}]\nenforceNodeAllocatable: [a]"
ODD_VALUES = (
    None,
    True,
    -1,
    0,
    1.5,
    1e300,
    float("nan"),
    10**400,
    "",
    "x",
    "\ud800",
    "\0",
    [],
    [[]],
    {},
    {"": {}},
)


def plan_pods(path):
    make_plan(derive_pools(MACHINE, Settings()), read_pod_stream([str(path)]).changes, {})


def plan_from_state(path):
    state = parse_checkpoint(path.read_text(), "state")
    make_plan(derive_pools(MACHINE, Settings()), [], state.entries)


def derive_from_settings(path):
    derive_pools(MACHINE, load_settings([path], root=path.parent).settings)


DOCUMENTS = [
    pytest.param(plan_pods, PODS, id="pods"),
    pytest.param(plan_from_state, STATE, id="state"),
    pytest.param(derive_from_settings, WARDEN + EVERY_SETTING, id="our-settings"),
    pytest.param(
        derive_from_settings, KUBELET + "evictionHard: {a: b}\nstaticPodPath: p", id="kubelet-settings"
    ),
    pytest.param(derive_from_settings, KUBELET + MEMORY, id="memory-settings"),
    pytest.param(derive_from_settings, "kubelet-arg: [max-pods=3]", id="k3s-settings"),
    pytest.param(derive_from_settings, CONFIG_MAP, id="config-map"),
]
FLAG_FILES = [
    pytest.param(derive_from_settings, FLAGS, id="flags"),
    pytest.param(derive_from_settings, UNIT, id="unit"),
    pytest.param(derive_from_settings, SCRIPT, id="script"),
    pytest.param(derive_from_settings, K3S, id="k3s"),
]


def with_one_value_replaced(document):
    yield from ODD_VALUES
    if isinstance(document, dict):
        for key, value in document.items():
            yield from ({**document, key: other} for other in with_one_value_replaced(value))
    elif isinstance(document, list):
        for index, value in enumerate(document):
            for other in with_one_value_replaced(value):
                yield [*document[:index], other, *document[index + 1 :]]


def count_refused(read, path, texts):
    refused = 0
    for text in texts:
        path.write_text(text)
        try:
            read(path)
        except InputError as error:
            assert error.remedy, text
            refused += 1
    return refused


@pytest.mark.parametrize(("read", "sample"), DOCUMENTS + FLAG_FILES)
def test_damaged_text_raises_only_our_errors(tmp_path, read, sample):
    assert count_refused(read, tmp_path / "file", [sample]) == 0
    assert count_refused(read, tmp_path / "file", damaged(sample, 200)) > 0


@pytest.mark.parametrize(("read", "sample"), DOCUMENTS)
def test_any_value_in_any_field_raises_only_our_errors(tmp_path, read, sample):
    (document,) = load_documents(sample, "sample")
    assert count_refused(read, tmp_path / "file", map(json.dumps, with_one_value_replaced(document))) > 0


@settings(max_examples=200)
@given(st.binary() | st.text("-?:,[]{}#&*!|>'\"%<= \n\ta1\\.").map(str.encode))
def test_any_bytes_raise_only_our_errors(data):
    with suppress(InputError):
        assert None not in load_documents(decode_text(data, "file"), "file")


@settings(max_examples=200)
@given(st.text("0123456789+-.eEikKmMGsh ") | st.floats() | st.integers())
def test_any_number_raises_only_our_errors(value):
    for parse in (parse_millicpu, parse_bytes, parse_nanoseconds):
        with suppress(InputError):
            assert parse(value) >= 0


cpu_sets = st.integers(1, 2**64).map(CpuSet)
names = st.text('aZ0-" é', max_size=4)


@settings(max_examples=30)
@given(cpu_sets, st.dictionaries(names, st.dictionaries(names, cpu_sets, min_size=1, max_size=3), max_size=3))
def test_a_written_state_reads_back(shared, entries):
    state = parse_checkpoint(render_checkpoint("static", shared, entries), "state")
    assert (state.shared, state.entries, state.checksum_ok) == (shared, entries, True)
