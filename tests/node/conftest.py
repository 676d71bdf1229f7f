from functools import partial

import pytest

from tests.support.fake_node import FakeNode


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["run", "agent"])
def agent(request):
    return request.param


@pytest.fixture
def make_node(tmp_path, version, agent):
    """Builds a node on each cgroup version, for each command."""
    return partial(FakeNode, tmp_path, version, agent=agent)
