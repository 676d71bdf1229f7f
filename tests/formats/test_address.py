import pytest

from cpuwarden.formats.address import parse_address


@pytest.mark.parametrize("text", ["[]:80", " []:80 "])
def test_empty_brackets_as_from_an_unset_variable_are_the_loopback_and_not_every_interface(text):
    assert parse_address(text, "--listen") == ("127.0.0.1", 80)
