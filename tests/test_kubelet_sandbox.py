"""The guard that keeps the benchmark's kubelet from running where it could change the machine."""

import os

import pytest

from benchmarks.kubelet import __main__ as benchmark
from benchmarks.kubelet import sandbox


def test_nothing_is_mounted_in_the_callers_namespaces(monkeypatch):
    monkeypatch.setattr(sandbox, "_mount", lambda *arguments, **options: pytest.fail("it mounted something"))
    with pytest.raises(SystemExit, match="the mnt namespace is the caller's"):
        sandbox.seal(sandbox.own_namespaces())


@pytest.mark.skipif(os.statvfs("/").f_flag & os.ST_RDONLY, reason="the root is read-only here")
def test_new_namespaces_are_not_enough_while_the_root_is_writable():
    elsewhere = dict.fromkeys(sandbox.own_namespaces(), "another")
    with pytest.raises(SystemExit, match=" / is writable"):
        sandbox.require_sealed(elsewhere)


def test_an_ordinary_user_is_told_why_it_is_skipped(monkeypatch, capsys):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(benchmark, "kubernetes_binaries", lambda: pytest.fail("it went on"))
    benchmark.main()
    assert "only root" in capsys.readouterr().out
