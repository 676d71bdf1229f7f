import socket
import tempfile
from pathlib import Path

import pytest

from cpuwarden.kubelet.sockets import find_cri_socket, find_nri_socket


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory(prefix="cw") as folder, socket.socket(socket.AF_UNIX) as crio:
        root = Path(folder)
        (root / "run/crio").mkdir(parents=True)
        (root / "var").mkdir()
        (root / "var/run").symlink_to("/run")
        crio.bind(str(root / "run/crio/crio.sock"))
        yield root


def test_the_hosts_absolute_links_stay_under_its_root(host):
    assert find_nri_socket(host) == host / "run/nri/nri.sock"


def test_without_a_setting_the_well_known_socket_that_exists_is_taken(host):
    assert find_cri_socket(None, host) == host / "run/crio/crio.sock"


@pytest.mark.parametrize("endpoint", ["unix:///var/run/mine.sock", "/run/mine.sock"])
def test_the_kubelets_endpoint_wins_even_while_it_is_absent(host, endpoint):
    assert find_cri_socket(endpoint, host) == host / "run/mine.sock"
