from pathlib import Path

import pytest

from cpuwarden.config import (
    load_agent_settings,
    load_kubelet_settings,
    load_settings,
    settings_from_fields,
)
from cpuwarden.config.table import SETTINGS
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Amount
from cpuwarden.core.settings import (
    CgroupDriver,
    CpuPolicy,
    IsolatedCpus,
    ModeSetting,
    NumaPolicy,
    NumaScope,
    PolicyOption,
    Settings,
)
from tests.support.shared import shared_path

KUBELET = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
STATIC = KUBELET + "cpuManagerPolicy: static\n"
WARDEN = "apiVersion: cpuwarden/v1\nkind: WardenConfiguration\n"
MIB = 2**20

EVERY_SETTING = """
cpuManagerPolicy: static
cpuManagerPolicyOptions: {full-pcpus-only: "true", strict-cpu-reservation: "false"}
cpuManagerReconcilePeriod: 1m
topologyManagerPolicy: restricted
topologyManagerScope: pod
topologyManagerPolicyOptions: {prefer-closest-numa-nodes: "true", max-allowable-numa-nodes: "16"}
reservedSystemCPUs: 1,3
kubeReserved: {cpu: 500m, memory: 1Mi, pid: "100"}
systemReserved: {cpu: "1"}
evictionHard: {memory.available: 7.5%}
maxPods: 20
cgroupRoot: /pods
cgroupDriver: systemd
systemCgroups: /system
cpuCFSQuota: false
cpuCFSQuotaPeriod: 5ms
staticPodPath: /manifests
containerRuntimeEndpoint: unix:///run/x.sock
featureGates: {A: true}
mode: guard
isolatedCPUs: ordinary
allowSplitCores: true
allowedCPUs: 0-7
minSharedCPUs: 2
allowBurstableExclusive: true
allowMixed: true
isolateHost: true
isolateIRQs: true
kernelPartitions: false
allowLowLatency: true
"""


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.fixture
def load(write, tmp_path):
    def load(*texts):
        return load_settings([write(f"file{index}", text) for index, text in enumerate(texts)], root=tmp_path)

    return load


def test_every_setting_reaches_its_attribute(load):
    loaded = load(WARDEN + EVERY_SETTING)
    assert loaded.warnings == ()
    assert loaded.settings == Settings(
        options=frozenset({PolicyOption.FULL_PCPUS_ONLY}),
        numa_policy=NumaPolicy.RESTRICTED,
        numa_scope=NumaScope.POD,
        prefer_closest_numa_nodes=True,
        max_numa_nodes=16,
        reserved_cpus=CpuSet.of([1, 3]),
        kube_reserved=Amount(500, MIB),
        system_reserved=Amount(1000),
        eviction_memory=0.075,
        max_pods=20,
        cgroup_root="/pods",
        cgroup_driver=CgroupDriver.SYSTEMD,
        system_cgroups="/system",
        cfs_quota=False,
        cfs_period_us=5000,
        reconcile_period_s=60,
        static_pod_path="/manifests",
        runtime_endpoint="unix:///run/x.sock",
        feature_gates={"A": True},
        mode=ModeSetting.GUARD,
        isolated_cpus=IsolatedCpus.ORDINARY,
        allow_split_cores=True,
        allowed_cpus=CpuSet.parse("0-7"),
        min_shared_cpus=2,
        allow_burstable_exclusive=True,
        allow_mixed=True,
        isolate_host=True,
        isolate_irqs=True,
        kernel_partitions=False,
        allow_low_latency=True,
    )
    defaults = vars(Settings())
    untouched = [name for name, value in vars(loaded.settings).items() if value == defaults[name]]
    assert untouched == ["policy"]


def test_every_setting_and_flag_is_documented():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    names = [
        *SETTINGS,
        *PolicyOption,
        *(f"--{setting.flag}" for setting in SETTINGS.values() if setting.flag),
    ]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_a_reported_configuration_loads_as_it_is(load):
    report = next(shared_path("seeds").glob("003_*")).read_text()
    loaded = load(report[report.index("apiVersion: kubelet") : report.index("create cgroup with")])
    assert (loaded.warnings, loaded.objections) == ((), ())
    assert loaded.settings == Settings(
        reserved_cpus=CpuSet.parse("0-1,20-21"),
        cgroup_root="/pods",
        cgroup_driver=CgroupDriver.SYSTEMD,
        static_pod_path="/etc/kubernetes/manifests",
    )


def test_the_policy_is_static_unless_a_kubelets_file_leaves_it_out(load):
    assert load().settings == load(WARDEN).settings == Settings()
    assert load(KUBELET, WARDEN + "cpuManagerPolicy: static").warnings == ()
    assert load(KUBELET + "cpuManagerPolicy: none").warnings == ()
    silent = load(KUBELET)
    assert silent.settings.policy is CpuPolicy.NONE
    assert "sets no cpuManagerPolicy, so the policy is none" in silent.warnings[0]


def test_zero_and_empty_values_mean_the_default(load):
    zeroes = 'cpuManagerReconcilePeriod: 0s\nmaxPods: 0\ncgroupRoot: ""\ncgroupDriver: ""\nkubeReserved:'
    assert load(STATIC + "cgroupRoot: /pods\nmaxPods: 5", KUBELET + zeroes).settings == Settings()


def test_later_files_win_and_mappings_merge_key_by_key(load):
    settings = load(
        STATIC + "maxPods: 5\nkubeReserved: {cpu: '1', memory: 1Mi}\nsystemReserved: {cpu: '1', memory: 1Mi}",
        WARDEN + "maxPods: 6\nkubeReserved: {cpu: 2}\nsystemReserved: {cpu: null}",
    ).settings
    assert settings == Settings(max_pods=6, kube_reserved=Amount(2000, MIB), system_reserved=Amount(0, MIB))


@pytest.mark.parametrize(
    ("main", "drop_in", "threshold"),
    [
        ("", "", 100 * MIB),
        ("evictionHard: {nodefs.available: 5%}", "", 0),
        ("evictionHard: {nodefs.available: 5%}\nmergeDefaultEvictionSettings: true", "", 100 * MIB),
        ("", "evictionHard: {nodefs.available: 5%}", 100 * MIB),
        ("evictionHard: {memory.available: 100%}", "", 0),
    ],
)
def test_the_default_eviction_threshold_survives_where_the_kubelet_keeps_it(load, main, drop_in, threshold):
    assert load(KUBELET + main, KUBELET + drop_in).settings.eviction_memory == threshold


def test_a_folder_gives_its_conf_files_in_order(write, tmp_path):
    write("d/20-late.conf", KUBELET + "maxPods: 20")
    write("d/10-early.conf", STATIC + "maxPods: 10")
    write("d/15/inner.conf", KUBELET + "maxPods: 15\ncgroupRoot: /inner")
    write("d/30.yaml", KUBELET + "maxPods: 30")
    loaded = load_settings([tmp_path / "d"])
    assert loaded.settings == Settings(max_pods=20, cgroup_root="/inner")
    assert [path.name for path in loaded.files] == ["d", "10-early.conf", "inner.conf", "20-late.conf"]
    assert "30.yaml is not read" in loaded.warnings[0]


def test_a_relative_static_pod_path_starts_from_its_file(write, tmp_path):
    loaded = load_settings([write("etc/config.yaml", WARDEN + "staticPodPath: pods")])
    assert loaded.settings.static_pod_path == str(tmp_path / "etc/pods")


def test_an_error_names_the_file_that_wrote_the_key(load):
    with pytest.raises(InputError, match=r"file0: kubeReserved\.cpu: 'lots' is not a quantity"):
        load(KUBELET + "kubeReserved: {cpu: lots}", KUBELET + "kubeReserved: {memory: 1Gi}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WARDEN + "allowedCpus: 0-3", "allowedCpus: .*no such setting; did you mean allowedCPUs"),
        (WARDEN + "clusterDNS: []", "clusterDNS: .*no such setting"),
        (WARDEN + "mode: manage", "mode: .*write auto"),
        (WARDEN + "minSharedCPUs: 0", "may never be empty"),
        (WARDEN + "isolateHost: 'true'", "isolateHost: expected true or false"),
        (WARDEN + "cgroupRoot: /pods/../..", "cgroupRoot: .* is not a cgroup name"),
        (WARDEN + "cpuCFSQuotaPeriod: 2s", "1ms to 1s"),
        (WARDEN + "cpuManagerReconcilePeriod: 10", "is not a duration"),
        (WARDEN + "reservedSystemCPUs: [0, 1]", "a list is not a CPU list"),
        (WARDEN + "reservedSystemCPUs: 0-999999999", "too large"),
        (WARDEN + "kubeReserved: {CPU: 1}", "did you mean cpu"),
        (WARDEN + "maxPods: -1", "out of range"),
        (WARDEN.replace("v1", "v2"), "apiVersion: .*write cpuwarden/v1"),
        (
            KUBELET + "cpuManagerPolicy: Static",
            "cpuManagerPolicy: 'Static' is not known; did you mean static",
        ),
        (STATIC + "cpuManagerPolicyOptions: {full-pcpu-only: 'true'}", "did you mean full-pcpus-only"),
        ("kind: kubeletConfiguration", "did you mean KubeletConfiguration"),
        ("cpuManagerPolicy: static", "the kind is missing"),
        ("kind: Pod", "holds no KubeletConfiguration"),
        ("just some words", "holds no KubeletConfiguration"),
        ("--max-pods=many", "file0: --max-pods: 'many' is not a whole number"),
        ("--kube-reserved=cpu", "--kube-reserved: 'cpu' has no value"),
        ("--reserved-cpus=3-1", "--reserved-cpus: .*backwards"),
        ('ARGS="--max-pods=3', "left open"),
    ],
    ids=lambda text: text.splitlines()[-1][:30],
)
def test_bad_settings_are_refused_with_place_and_remedy(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "key", "remedy"),
    [
        (STATIC + "reservedCpus: 0-4", "reservedCpus", "did you mean reservedSystemCPUs?"),
        (STATIC + "reservedSystemCpus: 0-4", "reservedSystemCpus", "did you mean reservedSystemCPUs?"),
        (
            STATIC + "cpuManagerPolicyOption: {}",
            "cpuManagerPolicyOption",
            "did you mean cpuManagerPolicyOptions?",
        ),
        (STATIC + "full-pcpus-only: true", "full-pcpus-only", "did you mean cpuManagerPolicyOptions?"),
        (STATIC + "isolateHost: true", "isolateHost", "put isolateHost in a WardenConfiguration"),
        (
            "--cpu-manager-policy=static --reserved-system-cpus=0",
            "--reserved-system-cpus",
            "did you mean --reserved-cpus?",
        ),
    ],
    ids=range(6),
)
def test_a_look_alike_changes_nothing_and_gets_a_suggestion(load, text, key, remedy):
    loaded = load(text)
    assert loaded.settings == Settings()
    assert [(found.key, found.remedy) for found in loaded.lookalikes] == [(key, remedy)]
    assert loaded.warnings == (str(loaded.lookalikes[0]),)


def test_options_under_the_none_policy_do_nothing_and_say_so(load):
    loaded = load(WARDEN + "cpuManagerPolicy: none\ncpuManagerPolicyOptions: {strict-cpu-reservation: true}")
    assert loaded.settings.options == frozenset()
    assert "none policy has no options" in loaded.warnings[0]


@pytest.mark.parametrize(
    ("given", "objection"),
    [
        ({"reservedSystemCPUs": 0}, "only text"),
        ({"kubeReserved": {"cpu": 1}}, "only text"),
        ({"cpuManagerPolicyOptions": {"full-pcpus-only": True}}, "only text"),
        ({"systemCgroups": "/system"}, "without cgroupRoot"),
        ({"cpuCFSQuotaPeriod": "5ms"}, "CustomCPUCFSQuotaPeriod"),
        ({"cpuManagerPolicyOptions": {"align-by-socket": "true"}, "featureGates": {"AllAlpha": True}}, None),
    ],
)
def test_what_only_a_stock_kubelet_refuses_is_an_objection(given, objection):
    objections = settings_from_fields({"cpuManagerPolicy": "static", **given}).objections
    assert [objection in found.problem for found in objections] == ([True] if objection else [])


def test_a_config_map_may_hold_our_own_kind(load):
    embedded = (WARDEN + "allowMixed: true").replace("\n", "\n    ")
    assert load(f"kind: ConfigMap\ndata:\n  other: x\n  c.conf: |\n    {embedded}").settings.allow_mixed


def test_flags_win_over_drop_ins_which_win_over_the_file(write, tmp_path):
    write("etc/k.yaml", STATIC + "maxPods: 1\nkubeReserved: {cpu: '1', memory: 1Mi}\nfeatureGates: {A: true}")
    write("etc/k.d/1.conf", KUBELET + "maxPods: 2\ncgroupRoot: /two")
    argv = (
        "/usr/bin/kubelet --max-pods 3 --config /etc/k.yaml --config-dir=/etc/k.d --kube_reserved=cpu=2 "
        "--feature-gates=B=false --cpu-cfs-quota=false "
        "--root-dir /data --kubeconfig=/kc --hostname-override=N1"
    )
    kubelet = load_kubelet_settings(argv=argv.split(), root=tmp_path)
    assert kubelet.settings == Settings(
        max_pods=3,
        cgroup_root="/two",
        kube_reserved=Amount(2000),
        feature_gates={"A": True, "B": False},
        cfs_quota=False,
    )
    assert (kubelet.root_dir, kubelet.kubeconfig, kubelet.node_name) == ("/data", "/kc", "n1")


def test_an_absolute_link_stays_under_the_root(write, tmp_path):
    write("store/k.yaml", STATIC)
    (tmp_path / "k.yaml").symlink_to("/store/k.yaml")
    assert load_kubelet_settings(argv=["--config=/k.yaml"], root=tmp_path).settings.policy is CpuPolicy.STATIC


def test_a_file_of_other_variables_is_not_taken_in_silence(load):
    assert "holds no kubelet flags" in load("version = 2\nroot = '/var/lib/containerd'").warnings[0]


def test_the_kubelets_other_settings_are_not_look_alikes(load):
    keys = "kubeletCgroups qosReserved evictionSoft podsPerCore staticPodURL"
    flags = (
        "--kubelet-cgroups=/k --runtime-cgroups=/r --container-runtime=remote --manifest-url=u --kubeconfig=k"
    )
    assert load(STATIC + "".join(f"{key}: x\n" for key in keys.split()), flags).warnings == ()


def test_a_drop_in_may_be_an_absolute_link_too(write, tmp_path):
    write("store/k.conf", STATIC)
    (tmp_path / "d").mkdir()
    (tmp_path / "d/k.conf").symlink_to("/store/k.conf")
    assert load_kubelet_settings(argv=["--config-dir=/d"], root=tmp_path).settings.policy is CpuPolicy.STATIC


def test_a_config_target_that_is_not_there_is_reported(load, tmp_path):
    loaded = load("--config=/gone.yaml --cpu-manager-policy=static")
    assert loaded.missing == (tmp_path / "gone.yaml",)
    assert "--config names /gone.yaml, which is not here" in loaded.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "--cpu-manager-policy=static\n--max-pods=7\n",
        "# flags\n--cpu-manager-policy static \\\n  --max-pods=7",
        "$ ps -ef\nroot 812 1 2 10:02 ? 00:01:10 /bin/kubelet --cpu-manager-policy=static --max-pods=7",
        'root@node:~# cat /etc/default/kubelet\nA="--cpu-manager-policy=static --max-pods=7"',
        "A=--max-pods=6\nA=--max-pods=7\nexport B='--cpu-manager-policy=\"static\"'  # why\nHOME=/root",
        'A="--cpu-manager-policy=static\n  --max-pods=7"',
        "A=--cpu-manager-policy=static \\\n# --max-pods=6 \\\n --max-pods=7",
        'Environment="A=--cpu-manager-policy=static" B=--max-pods=7',
        "[Service]\nEnvironment=N=7 X=--max-pods=6\nExecStart=/k --cpu-manager-policy=static --max-pods=${N}",
        "Environment=N=7\nExecStart=/bin/sh -c '/k/kubelet --cpu-manager-policy=static --max-pods=$N'",
        "Environment=A=--max-pods=x\nEnvironment=\nEnvironment=B=--max-pods=7 C=--cpu-manager-policy=static",
    ],
    ids=range(11),
)
def test_flags_are_found_however_they_are_saved(load, text):
    assert load(text).settings == Settings(max_pods=7)


def test_a_unit_and_its_drop_ins_make_one_command_line(load, write):
    write("etc/env", "EXTRA=--max-pods=7")
    loaded = load(
        "[Service]\nExecStart=/k --cgroup-root=/replaced",
        "[Service]\nEnvironmentFile=/etc/env\nEnvironmentFile=-/gone\nExecStart=\nExecStart=/k $CPU $EXTRA",
        "[Service]\nEnvironment=CPU=--cpu-manager-policy=static EXTRA=--max-pods=6",
    )
    assert (loaded.settings, loaded.warnings) == (Settings(max_pods=7), ())


def test_the_agent_takes_root_driver_and_reservations_from_the_kubelet(write):
    kubelet = load_kubelet_settings(
        [
            write(
                "k",
                KUBELET
                + "cgroupRoot: /pods\ncgroupDriver: systemd\nreservedSystemCPUs: '0'\nsystemCgroups: /s",
            )
        ]
    )
    ours = write(
        "w", WARDEN + "reservedSystemCPUs: '1'\ncgroupRoot: /pods\ntopologyManagerPolicy: restricted"
    )
    loaded = load_agent_settings(kubelet, [ours])
    assert kubelet.settings.policy is CpuPolicy.NONE
    assert loaded.settings == Settings(
        cgroup_root="/pods",
        cgroup_driver=CgroupDriver.SYSTEMD,
        reserved_cpus=CpuSet.of([0]),
        numa_policy=NumaPolicy.RESTRICTED,
    )
    assert loaded.warnings == (
        f"{ours}: reservedSystemCPUs is ignored: the agent takes the kubelet's; set it there",
    )


@pytest.fixture
def agent(write):
    def agent(theirs, ours, **keywords):
        return load_agent_settings(
            load_kubelet_settings([write("k", theirs)]), [write("w", ours)], **keywords
        )

    return agent


@pytest.mark.parametrize("theirs", [STATIC, KUBELET + "cpuManagerPolicy: none", "--cpu-manager-policy=none"])
def test_the_kubelets_own_file_is_refused_as_the_agents(agent, theirs):
    with pytest.raises(InputError, match=r"w: these are a kubelet's settings.*--kubelet-config"):
        agent(theirs, theirs)


ALIGNED = """
topologyManagerPolicy: restricted
topologyManagerScope: pod
topologyManagerPolicyOptions: {prefer-closest-numa-nodes: "true"}
cpuManagerPolicyOptions: {full-pcpus-only: "true"}
"""
WHOLE_CORES = frozenset({PolicyOption.FULL_PCPUS_ONLY})


def test_what_the_agents_settings_leave_out_is_the_kubelets(agent):
    loaded = agent(STATIC + ALIGNED, WARDEN)
    assert loaded.warnings == ()
    assert loaded.settings == Settings(
        options=WHOLE_CORES,
        numa_policy=NumaPolicy.RESTRICTED,
        numa_scope=NumaScope.POD,
        prefer_closest_numa_nodes=True,
    )


def test_what_the_agents_settings_name_wins(agent):
    ours = ALIGNED.replace("restricted", "none").replace("pod", "container").replace("true", "false")
    loaded = agent(STATIC + ALIGNED, WARDEN + ours)
    assert (loaded.settings, loaded.warnings) == (Settings(), ())


def test_options_of_the_agents_own_say_which_of_the_kubelets_they_drop(agent):
    loaded = agent(STATIC + ALIGNED, WARDEN + "cpuManagerPolicyOptions: {}")
    assert loaded.settings.options == frozenset()
    assert "leaves out the kubelet's full-pcpus-only" in loaded.warnings[0]


def test_remembered_options_stand_in_only_for_a_kubelet_that_can_have_none(agent):
    assert agent(KUBELET, WARDEN, remembered_options=WHOLE_CORES).settings.options == WHOLE_CORES
    assert agent(STATIC, WARDEN, remembered_options=WHOLE_CORES).settings.options == frozenset()


def test_an_inherited_option_that_cannot_hold_does_not_stop_the_agent(agent):
    theirs = STATIC + "cpuManagerPolicyOptions: {align-by-socket: 'true'}"
    loaded = agent(theirs, WARDEN + "topologyManagerPolicy: single-numa-node")
    assert loaded.settings == Settings(numa_policy=NumaPolicy.SINGLE_NUMA_NODE)
    assert "switched off" in loaded.warnings[0]


def test_a_newer_kubelets_options_are_a_warning(write):
    newer = ALIGNED.replace('"true"}', '"true", from-the-future: "true"}')
    kubelet = load_kubelet_settings([write("k", STATIC + newer)])
    assert (kubelet.settings.options, kubelet.settings.prefer_closest_numa_nodes) == (WHOLE_CORES, True)
    assert ["'from-the-future' is not known" in warning for warning in kubelet.warnings] == [True, True]
    assert kubelet.objections == ()


def test_a_misspelt_option_is_known_to_stop_the_kubelet():
    loaded = settings_from_fields(
        {"cpuManagerPolicy": "static", "cpuManagerPolicyOptions": {"full-pcpu-only": "1"}}
    )
    assert "did you mean full-pcpus-only" in str(loaded.objections[0])


def test_the_memory_policy_and_the_enforced_cgroups_are_known():
    assert (load_kubelet_settings().memory_policy, load_kubelet_settings().reserved_cgroups) == ("None", ())
    flags = "--memory-manager-policy=Static --kube-reserved-cgroup=/k --system-reserved-cgroup=/s"
    kubelet = load_kubelet_settings(argv=[*flags.split(), "--enforce-node-allocatable=pods,system-reserved"])
    assert (kubelet.memory_policy, kubelet.reserved_cgroups) == ("Static", ("/s",))
