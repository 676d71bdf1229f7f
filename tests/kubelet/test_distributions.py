"""Each distribution's kubelet is found with no flag."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from cpuwarden.core.errors import InputError
from cpuwarden.kubelet import sockets
from cpuwarden.kubelet.discovery import KubeletFinder, checkpoint_file, find_kubelet, kubelet_names
from tests.kubelet.distributions import K3S_DROP_INS, LAYOUTS, SNAP
from tests.support.nodes import doctor, kubelet_yaml

each_distribution = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def seen_from(root):
    kubelet = find_kubelet(None, root)
    settings = kubelet.settings
    paths = (
        checkpoint_file(kubelet, root),
        sockets.find_pod_resources_socket(kubelet.root_dir, root),
        sockets.find_cri_socket(settings.runtime_endpoint, root),
        sockets.find_nri_socket(root),
    )
    return (
        # Not `settings.policy`, which the checkpoint alone can make static.
        kubelet.fields["cpuManagerPolicy"],
        (str(settings.reserved_cpus), settings.kube_reserved.millicpu, settings.system_reserved.millicpu),
        kubelet_names(kubelet).kubepods,
        [f"/{path.resolve(strict=True).relative_to(root)}" for path in paths],
        kubelet.warnings,
    )


def expected(layout):
    own = [f"{layout.root_dir}/{name}" for name in ("cpu_manager_state", "pod-resources/kubelet.sock")]
    return "static", layout.reserved, layout.kubepods, [*own, layout.cri, "/run/nri/nri.sock"], ()


@each_distribution
def test_from_a_pod_that_has_the_host_in_a_folder(tmp_path, layout):
    assert seen_from(layout.build(tmp_path)) == expected(layout)


@pytest.mark.skipif(os.geteuid() != 0, reason="chroot needs root")
@each_distribution
def test_on_the_host(tmp_path, layout):
    # This also loads the modules and data that the child could not reach.
    seen_from(layout.build(tmp_path))
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), os.chroot, (tmp_path,)) as child:
        assert child.submit(seen_from, Path("/")).result() == expected(layout)


@each_distribution
def test_before_the_kubelet_runs_its_settings_are_right_or_not_found(tmp_path, layout):
    root = layout.build(tmp_path, running=False)
    if layout.starts_from_files:
        assert seen_from(root) == expected(layout)
    else:
        assert find_kubelet(None, root) is None


@each_distribution
def test_doctor_finds_no_error_on_a_sound_node(tmp_path, layout):
    findings = doctor("--machine", layout.build(tmp_path))["findings"]
    assert [it["id"] for it in findings if it["severity"] == "error" or it["id"] == "nri-disabled"] == []


def test_microk8s_flag_file_can_also_be_given(tmp_path):
    root = LAYOUTS["MicroK8s"].build(tmp_path)
    given, found = find_kubelet(root / f"{SNAP[1:]}/current/args/kubelet", root), find_kubelet(None, root)
    assert (given.settings, given.root_dir) == (found.settings, found.root_dir)
    assert given.kubeconfig == found.kubeconfig == f"{SNAP}/current/credentials/kubelet.config"


def test_k3s_is_read_again_once_it_has_written_its_kubelets_files_and_not_for_an_edit(tmp_path):
    finder = KubeletFinder(None, LAYOUTS["k3s"].build(tmp_path))
    assert (finder.find().settings.max_pods, finder.find().settings.eviction_memory) == (110, 0)
    (tmp_path / f"{K3S_DROP_INS[1:]}/50-mine.conf").write_text(kubelet_yaml(maxPods=20))
    assert finder.find().settings.max_pods == 110
    os.utime(tmp_path / f"{K3S_DROP_INS[1:]}/00-k3s-defaults.conf", ns=(1, 1))
    assert finder.find().settings.max_pods == 20


def test_a_later_k3s_file_replaces_the_arguments_of_an_earlier_one(tmp_path):
    found = find_kubelet(None, LAYOUTS["k3s before 1.32, moved, and beside Docker"].build(tmp_path))
    assert (found.settings.max_pods, found.kubeconfig) == (110, "/data/agent/kubelet.kubeconfig")


def test_k3s_without_a_unit_says_that_its_flags_are_unknown(tmp_path):
    (LAYOUTS["k3s"].build(tmp_path) / "etc/systemd/system/k3s.service").unlink()
    found = find_kubelet(None, tmp_path)
    assert str(found.settings.reserved_cpus) == "7" and "flags are not known" in found.warnings[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("etc/rancher/k3s/config.yaml", "token: hush: ["),
        ("etc/systemd/system/k3s.service", "[Service]\nExecStart=k3s --token 'hush"),
    ],
)
def test_an_error_in_a_file_of_k3s_never_quotes_its_token(tmp_path, name, text):
    (LAYOUTS["k3s"].build(tmp_path) / name).write_text(text)
    with pytest.raises(InputError, match=name) as refusal:
        find_kubelet(None, tmp_path)
    assert "hush" not in str(refusal.value)
