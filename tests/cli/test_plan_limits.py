"""Each stated limit, passed by a real process that has 1 GiB of address space and 20 s of CPU time."""

import json
import re
import resource
import subprocess
import sys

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
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_manifest_past_a_limit_is_refused_in_one_line(tmp_path, limit):
    make_text, message = PAST_A_LIMIT[limit]
    (tmp_path / "file").write_text(make_text())
    result = plan_under_caps(tmp_path / "file")
    assert result.returncode == 2
    assert re.fullmatch(f"error: {tmp_path}/file: .*{message}.*; .*\n", result.stderr)


def test_an_endless_file_is_refused():
    assert "/dev/zero: is larger than 64 MiB" in plan_under_caps("/dev/zero").stderr


def test_variables_in_a_unit_cannot_expand_without_end(tmp_path):
    (tmp_path / "unit").write_text(f"Environment=A={'x' * 50_000}\nExecStart=/k {'$A' * 50_000}")
    assert "more than 256 KiB" in plan_under_caps("--config", tmp_path / "unit").stderr
