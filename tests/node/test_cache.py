"""Pools that are a cache give way when the daemon needs their memory."""

import pytest
from admin_harness import events, raise_gpu_error
from node_harness import MIB, RefusedError, eventually


def leave(node, name, options="durable cache", **environment):
    """An idle pool of 4 MiB."""
    writer = node.opener(name, options, **environment)
    writer.write("w", 1, size=4 * MIB)
    writer("close")


def test_the_longest_idle_cache_goes_first_and_no_other_pool_does(node):
    leave(node, "kept", "durable")
    for name in "held", "used", "old", "new":
        leave(node, name)
    tenant = node.pools()["kept"]["name"].split("/")[1]
    node.ctl("quota", tenant, node.pools()["kept"]["device"], "20MiB")
    holder = node.opener("held", "read_only")
    node.opener("used", "read_only")("close")

    writer = node.opener()
    with pytest.raises(RefusedError, match="RESOURCE_EXHAUSTED"):
        writer(f"create x {14 * MIB}")
    assert len(node.pools()) == 6, "caches were deleted in vain"
    writer.write("x", 2, size=8 * MIB)
    assert node.pools().keys() == {"kept", "held", "used", "p"}
    assert [event["resource"][-3:] for event in events(node, "POOL_EVICTED")] == ["old", "new"]
    assert holder("read w") == "1"


def test_a_tenant_takes_anothers_cache_for_the_budget_but_not_for_its_quota(host_node):
    homes = {name: {"GPUMEMD_DIR": str(host_node.root / name)} for name in "ab"}
    host_node.start(
        'host_budget = "12MiB"\n'
        + "".join(
            f'[tenants.{name}]\nsocket_directory = "{host_node.root / name}"\n'
            'quota = { host = "8MiB" }\n'
            for name in homes
        )
    )
    leave(host_node, "a1", **homes["a"])
    leave(host_node, "a2", **homes["a"])
    leave(host_node, "b1", **homes["b"])
    writer = host_node.opener(**homes["b"])
    with pytest.raises(RefusedError, match="RESOURCE_EXHAUSTED"):
        writer(f"create x {10 * MIB}")
    assert host_node.pools().keys() == {"a1", "a2", "b1", "p"}
    writer.write("x", 2, size=8 * MIB)
    assert host_node.pools().keys() == {"a2", "p"}


def test_a_request_that_exceeds_the_quota_once_rounded_takes_no_cache(host_node):
    homes = {name: {"GPUMEMD_DIR": str(host_node.root / name)} for name in "ab"}
    host_node.start(
        "".join(
            f'[tenants.{name}]\nsocket_directory = "{host_node.root / name}"\n'
            'quota = { host = "7MiB" }\n'
            for name in homes
        )
    )
    leave(host_node, "a1", **homes["a"])
    writer = host_node.opener(**homes["b"])
    with pytest.raises(RefusedError, match="RESOURCE_EXHAUSTED"):
        writer(f"create x {13 * MIB // 2}")
    assert host_node.pools().keys() == {"a1", "p"}


def test_a_cache_gives_way_when_the_driver_has_no_memory(fake_node):
    leave(fake_node, "cache")
    (gpu,) = [each for each in fake_node.status()["devices"] if int(each["usedBytes"])]
    with fake_node.gpus.foreign_memory(int(gpu["capacityBytes"]) - 12 * MIB):
        writer = fake_node.opener()
        writer.write("x", 2, size=8 * MIB)
    assert fake_node.pools().keys() == {"p"}


def test_a_sleeping_cache_gives_way_to_another_pools_sleep(gpu_node):
    gpu_node.start('host_budget = "6MiB"')
    leave(gpu_node, "cache")
    leave(gpu_node, "kept", "durable")
    gpu_node.ctl("sleep", "cache")
    gpu_node.ctl("sleep", "kept")
    assert gpu_node.pools().keys() == {"kept"}
    assert gpu_node.opener("kept")("read w") == "1"


def test_a_suspect_cache_is_loaded_again(fake_node):
    def share(value):
        actor = fake_node.actor()
        return actor, actor(f"share p cuda:0 durable cache value={value}")

    first, _ = share(1)
    assert share(2)[1] == "mapped"
    raise_gpu_error(fake_node, None)
    eventually(lambda: fake_node.pools()["p"]["suspect"])
    second, role = share(3)
    assert (role, second("read a"), first("read a")) == ("loaded", "3", "1")
