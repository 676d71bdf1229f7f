"""Shorthand for the core's scenario tests."""

from dataclasses import replace

from cpuwarden.core.admission import admit
from cpuwarden.core.ledger import Tenant
from cpuwarden.core.refit import refit
from cpuwarden.core.refusal import Refusal
from tests.support.builders import cpus
from tests.support.guarantees import assert_guarantees


def running(ledger, *pods):
    for pod in pods:
        outcome = admit(ledger, pod)
        assert not isinstance(outcome, Refusal), outcome.message
        ledger = outcome.ledger
        assert_guarantees(ledger)
    return ledger


def refused(ledger, pod):
    outcome = admit(ledger, pod)
    assert isinstance(outcome, Refusal), outcome.granted
    return outcome


def held(ledger, uid, name="app"):
    return str(ledger.held(uid, name))


def tenant(pod, **grants):
    return Tenant(pod, {name: cpus(text) for name, text in grants.items()})


def refitted(pools, tenants, **options):
    """Also checks that a second pass changes nothing."""
    result = refit(pools, tenants, **options)
    assert_guarantees(result.ledger)
    again = refit(pools, result.ledger.tenants.values())
    assert not again.moves
    assert again.ledger.tenants == result.ledger.tenants
    return result


def changed(ledger, pod):
    """The refit after a running pod's description has changed."""
    tenants = {**ledger.tenants, pod.uid: replace(ledger.tenants[pod.uid], pod=pod)}
    return refitted(ledger.pools, tenants.values())


def assert_clean_restart(ledger):
    assert not refitted(ledger.pools, ledger.tenants.values()).moves
