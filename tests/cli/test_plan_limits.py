"""Each stated limit, passed by a real process that has 1 GiB of address space and 20 s of CPU time."""

import gzip
import json
import re
import resource
import subprocess
import sys
import tarfile

import pytest

from tests.support.plan_command import F8, manifest


def alias_bomb(merged):
    def level(number):
        aliases = ",".join([f"*a{number}"] * 9)
        return f"a{number + 1}: &a{number + 1} " + (f"{{<<: [{aliases}]}}" if merged else f"[{aliases}]")

    return "\n".join(["a0: &a0 {k: v}", *map(level, range(30))])


def deployment(replicas, containers=1):
    spec = {"containers": [{"name": f"c{number}"} for number in range(containers)]}
    workload = {"replicas": replicas, "template": {"spec": spec}}
    return json.dumps({"kind": "Deployment", "metadata": {"name": "w"}, "spec": workload})


def plan_under_caps(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [sys.executable, "-m", "cpuwarden", "plan", "--machine", F8, "-o", "json", *arguments]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)


def assert_refused(result, source, message):
    assert result.returncode == 2
    assert re.fullmatch(f"error: {source}: .*{message}.*; .*\n", result.stderr)


PAST_A_LIMIT = {
    "yaml-nesting": (lambda: "[" * 10**6, "nested more than 100"),
    "block-nesting": (lambda: "- " * 10**6, "nested more than 100"),
    "json-nesting": (lambda: '{"a":' * 10**6, "nested more than 100"),
    "json-values": (lambda: '{"a":[' + "[]," * 10**7 + "[]]}", "more than 2,000,000 values"),
    "yaml-values": (lambda: "- a\n" * 3 * 10**6, "more than 2,000,000 values"),
    "aliases": (lambda: alias_bomb(merged=False), "more than 2,000,000 values"),
    "merges": (lambda: alias_bomb(merged=True), "more than 2,000,000 values"),
    "replicas": (lambda: deployment(2 * 10**9), "spec.replicas: .*more than 10,000 pods"),
    "containers": (lambda: deployment(1, containers=1001), "more than 1,000 containers"),
    "all-containers": (lambda: deployment(10_000, containers=11), "more than 100,000 containers"),
    "exponent": (lambda: json.dumps(manifest("a", "1e999999999")), "exponent"),
    "digits": (lambda: json.dumps(manifest("a", "1" * 10**7)), "at most 64 characters"),
    "amount": (lambda: json.dumps(manifest("a", "8Ei")), "too large"),
    "annotations": (
        lambda: json.dumps(manifest("a", metadata={"annotations": {"a": "b" * 10**7}})),
        "256 KiB",
    ),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_manifest_past_a_limit_is_refused_in_one_line(tmp_path, limit):
    make_text, message = PAST_A_LIMIT[limit]
    (tmp_path / "file").write_text(make_text())
    assert_refused(plan_under_caps(tmp_path / "file"), tmp_path / "file", message)


def archive(*members, content=b""):
    """Written by hand, so that a member can claim any size and gzip's parts can repeat."""
    headers = []
    for name, size in members:
        member = tarfile.TarInfo(name)
        member.size = size
        headers.append(member.tobuf(tarfile.GNU_FORMAT))
    return gzip.compress(b"".join(headers)) + content


def cadvisor(node, cpu):
    return json.dumps({"topology": [{"node_id": node, "cores": [{"thread_ids": [cpu]}]}]}).encode()


PAST_AN_OPTIONS_LIMIT = {
    "flags": ("--config", lambda: b"--v=2\n" * 10**6, "more than 256 KiB"),
    "cpu-list": ("--config", lambda: b"--reserved-cpus=0-999999999", "CPU id 999999999 is too large"),
    "state-cpu": (
        "--state",
        lambda: b'{"policyName":"static","defaultCpuSet":"0-999999999"}',
        "CPU id 999999999 is too large",
    ),
    "machine-text": ("--machine", lambda: b"a\n" * 2**23, "larger than 8 MiB"),
    "lscpu-cpu": ("--machine", lambda: b"CPU,Core\n999999999,0", "between 0 and 16383"),
    "lscpu-node": ("--machine", lambda: b"CPU,Core,Node\n0,0,999999999", "node id 999999999 is too large"),
    "cadvisor-cpu": ("--machine", lambda: cadvisor(0, 10**12), "<= 16383"),
    "cadvisor-node": ("--machine", lambda: cadvisor(10**12, 0), "<= 1023"),
    "archive-size": (
        "--machine",
        lambda: archive(("a", 2**31), content=gzip.compress(bytes(2**20)) * 2**11),
        "unpacks to over 128 MiB",
    ),
    "archive-entries": ("--machine", lambda: archive(*[("a", 0)] * 1000) * 200, "more than 100000 entries"),
    "archive-path": ("--machine", lambda: archive(("a" * 5000, 0)), "path .* is too long"),
    "archive-depth": ("--machine", lambda: archive(("a/" * 70 + "a", 0)), "path .* is too long"),
    "archive-header": ("--machine", lambda: archive(("a" * 10**7, 0)), "header .* is too long"),
}


@pytest.mark.parametrize("limit", PAST_AN_OPTIONS_LIMIT)
def test_an_options_file_past_a_limit_is_refused_in_one_line(tmp_path, limit):
    option, make_data, message = PAST_AN_OPTIONS_LIMIT[limit]
    (tmp_path / "file").write_bytes(make_data())
    assert_refused(plan_under_caps(option, tmp_path / "file"), tmp_path / "file", message)


def test_a_shape_with_too_many_cpus_is_refused():
    assert_refused(plan_under_caps("--machine", "cores=999999999"), "machine shape .*", "too many")


def test_a_folder_with_too_many_files_is_refused(tmp_path):
    for number in range(10_001):
        (tmp_path / f"{number}.yaml").touch()
    assert_refused(plan_under_caps(tmp_path), tmp_path, "more than 10,000 files")


def test_an_oversized_file_in_a_machines_folder_counts_as_absent(tmp_path):
    cpus = tmp_path / "sys/devices/system/cpu"
    (cpus / "cpu0").mkdir(parents=True)
    with open(cpus / "online", "wb") as sparse:
        sparse.truncate(2**31)
    assert json.loads(plan_under_caps("--machine", tmp_path).stdout)["usable"] == "0"


def test_an_endless_file_is_refused():
    assert "/dev/zero: is larger than 64 MiB" in plan_under_caps("/dev/zero").stderr


def test_variables_in_a_unit_cannot_expand_without_end(tmp_path):
    (tmp_path / "unit").write_text(f"Environment=A={'x' * 50_000}\nExecStart=/k {'$A' * 50_000}")
    assert "more than 256 KiB" in plan_under_caps("--config", tmp_path / "unit").stderr
