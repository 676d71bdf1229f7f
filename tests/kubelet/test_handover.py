"""The file for a static kubelet that takes over, against what a real one does with it."""

import pytest

from cpuwarden.core.errors import WardenError
from cpuwarden.core.settings import PolicyOption
from cpuwarden.kubelet.handover import kubelet_checkpoint
from tests.support.builders import S8, empty_node, guaranteed, place


def test_under_full_pcpus_only_a_running_container_needs_as_many_cpus_free_again():
    node = empty_node(S8, options=[PolicyOption.FULL_PCPUS_ONLY])
    assert '"app":"1,5"' in kubelet_checkpoint(place(node, guaranteed("small", 2)))
    with pytest.raises(WardenError, match=r"default/large .*needs 4 more CPUs free .*, and 2 would be"):
        kubelet_checkpoint(place(node, guaranteed("large", 4)))
