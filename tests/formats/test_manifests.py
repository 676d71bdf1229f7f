import pytest

from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Amount, Qos, Resources, Role
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.manifests import pod_from_object

MIB = 2**20


def read(spec="containers: [{name: app}]", metadata="name: p", **options):
    (document,) = load_documents(f"kind: Pod\nmetadata: {{{metadata}}}\nspec: {{{spec}}}", "pod.yaml")
    return pod_from_object(document, "pod.yaml", **options)


def app(resources):
    return f"containers: [{{name: app, resources: {{{resources}}}}}]"


def test_an_absent_request_equals_its_limit():
    pod = read(app("limits: {cpu: 2, memory: 1Mi}"))
    assert pod.containers[0].resources == Resources(Amount(2000, MIB), Amount(2000, MIB))
    assert pod.qos is Qos.GUARANTEED


def test_a_request_of_zero_is_not_defaulted():
    pod = read(app("requests: {cpu: 0}, limits: {cpu: 2, memory: 1Mi}"))
    assert (pod.requests.millicpu, pod.qos) == (0, Qos.BURSTABLE)


def test_containers_come_in_start_order_with_their_roles():
    pod = read("containers: [{name: c}], initContainers: [{name: a, restartPolicy: Always}, {name: b}]")
    assert [(each.name, each.role) for each in pod.containers] == [
        ("a", Role.SIDECAR),
        ("b", Role.INIT),
        ("c", Role.APP),
    ]


def test_overhead_is_charged_but_leaves_the_class_alone():
    pod = read(app("limits: {cpu: 2, memory: 1Mi}") + ", overhead: {cpu: 250m}")
    assert (pod.requests.millicpu, pod.qos) == (2250, Qos.GUARANTEED)


def test_pod_level_requests_default_to_the_containers_and_then_to_the_limits():
    pod = read(app("requests: {cpu: 1}") + ", resources: {limits: {cpu: 4, memory: 8Mi}}")
    assert pod.pod_resources == Resources(Amount(1000, 8 * MIB), Amount(4000, 8 * MIB))
    assert read(app("") + ", resources: {}").pod_resources is None


@pytest.mark.parametrize(
    ("fields", "priority"),
    [
        ("priorityClassName: system-node-critical", 2_000_001_000),
        ("priorityClassName: system-cluster-critical", 2_000_000_000),
        ("priorityClassName: gold, priority: 7", 7),
        ("priorityClassName: gold", 0),
    ],
)
def test_priority_is_the_stated_one_or_a_system_class(fields, priority):
    assert read(f"{app('')}, {fields}").priority == priority


def test_a_pod_is_static_by_its_source_annotation_or_when_told():
    assert read(metadata="name: p, annotations: {kubernetes.io/config.source: file}").static
    assert not read(metadata="name: p, annotations: {kubernetes.io/config.source: api}").static
    assert read(static=True).static


def test_a_missing_uid_follows_from_the_name():
    assert read().uid == read(app("limits: {cpu: 1}")).uid != read(metadata="name: p, namespace: other").uid
    assert read(metadata="name: p, uid: abc-1").uid == "abc-1"


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("", "pod.yaml: metadata.name: a name is required"),
        ("name: Web", "metadata.name: 'Web' is not a valid name; use lower-case"),
        ("name: ../../etc", "not a valid name"),
        ('name: "a\\n"', "not a valid name"),
        (f"name: {'a' * 254}", "253 at most"),
        pytest.param(f"name: p, annotations: {{a: {'x' * 2**18}}}", "256 KiB", id="long-annotations"),
        ("name: 12", "metadata.name: expected text, found 12; put it in quotes"),
        ("name: p, namespace: a.b", "metadata.namespace: "),
        ("name: p, uid: ../x", "metadata.uid: .* is not a UID"),
        ("name: p, annotations: {a: true}", r"metadata\.annotations\.a: expected text"),
    ],
)
def test_metadata_that_the_api_server_refuses_is_refused(metadata, message):
    with pytest.raises(InputError, match=message):
        read(metadata=metadata)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "spec.containers: a pod needs a container"),
        ("containers: {name: a}", "spec.containers: expected a list"),
        ("containers: [{name: a}], initContainers: [{name: a}]", r"containers\[0\].name: two containers"),
        ("containers: [{name: a_b}]", "not a valid name"),
        (app("") + ", initContainers: [{name: i, restartPolicy: always}]", "write Always"),
        (
            app("requests: {cpu: 3}, limits: {cpu: 2}"),
            r"\[0\].resources.requests.cpu: .*above the limit of 2",
        ),
        (app("requests: {memory: 1}, limits: {memory: 0}"), "requests.memory: .*above the limit"),
        (app("limits: {cpu: -1}"), "limits.cpu: -1 is negative"),
        (app("limits: {memory: 2GB}"), "limits.memory: '2GB' is not a quantity"),
        (app("limits: {CPU: 2}"), "limits.CPU: 'CPU' is not a resource"),
        (app("") + ", priority: 3000000000", "spec.priority: .*out of range"),
        (app("requests: {cpu: 2}") + ", resources: {requests: {cpu: 1}}", "containers request more cpu"),
        (app("limits: {cpu: 2}") + ", resources: {limits: {cpu: 1}}", "app has a higher cpu limit"),
        (app("requests: {cpu: 2}") + ", resources: {limits: {cpu: 1}}", "above the limit"),
    ],
)
def test_a_spec_that_the_api_server_refuses_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        read(spec)
