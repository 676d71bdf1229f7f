"""What must be true of any ledger, checked without the placement code's help."""

from itertools import combinations

from cpuwarden.core.pods import Role


def assert_guarantees(ledger):
    pools = ledger.pools
    grants = [
        (tenant, member, tenant.grants[member.name])
        for tenant in ledger.tenants.values()
        for member in tenant.pod.containers
        if member.name in tenant.grants
    ]
    assert len(grants) == sum(len(tenant.grants) for tenant in ledger.tenants.values())
    held = set()
    for tenant, member, own in grants:
        assert own and own <= pools.usable - pools.reserved
        assert len(own) * 1000 <= member.resources.requests.millicpu
        assert len(own) * 1000 == member.resources.requests.millicpu or member.name in tenant.shortfalls
        held.update(own)
    for (tenant, earlier, own), (other, _, theirs) in combinations(grants, 2):
        hands_on = tenant is other and earlier.role is Role.INIT
        assert own.isdisjoint(theirs) or hands_on

    assert set(ledger.exclusive) == held
    assert set(ledger.shared) == set(pools.shareable) - held
    assert ledger.shared <= pools.usable - pools.isolated
    assert len(ledger.shared) >= pools.min_shared >= 1
