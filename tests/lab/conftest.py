import pytest

from lab.layout import in_guest
from tests.lab.support.guest import this_guest

# These take minutes, and run only when they are named: by `make soak` and `make bench`.
collect_ignore = [
    "test_guard_soak.py",
    "test_manage_soak.py",
    "test_exclusivity.py",
    "test_faults.py",
    "test_soak.py",
]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    if not in_guest():
        pytest.fail(
            "lab tests change the whole machine, so they run only in a guest: make lab", pytrace=False
        )


@pytest.fixture(scope="session")
def guest():
    return this_guest()
