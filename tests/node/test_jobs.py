"""What the daemon knows of jobs. Their pools are made by hand, with the labels of job_status.h."""

import datetime as dt
import json
import re
import time

import pytest
from admin_harness import events, job_pool, refused, report_safe_step
from node_harness import FAKE_UUIDS, MIB, eventually

SECOND = 10**9


def leave(node, job, rank=0, part="", **options):
    """Makes a pool of a job that no process holds."""
    actor = node.actor(job_pool(job, rank, part, **options), "create w 1", "close")
    actor.exit()


def leave_job(node):
    for rank in (0, 1):
        for part in ("", "copies", "cpu"):
            leave(node, "j", rank, part)


def deleted(node, *arguments):
    lines = node.ctl("delete", *arguments).splitlines()
    return sorted(re.fullmatch("deleted tenants/.*?/pools/(.*)", line)[1] for line in lines)


def safe_steps(node):
    return {name: pool.get("safeStep", {}).get("step") for name, pool in node.pools().items()}


def test_deleting_a_job_takes_its_pools_and_no_others(fake_node):
    leave_job(fake_node)
    leave(fake_node, "j", 2, ranks=3, device="cuda:0")
    parts = sorted(fake_node.pools())
    others = {
        "j.restored": "job=j rank=0 ranks=2 part=restored",
        "j.notes": "job=j",
        "j.rank3": "job=j rank=1 ranks=4",
        "j.rank4": "job=j.rank4 rank=0 ranks=1",
        "j.rank5": "job=j rank=5",
        "j.rank6.copies": "",
        "jj": "job=jj rank=0 ranks=1",
    }
    fake_node.actor(*(f"open {name} host durable {labels}" for name, labels in others.items()))
    assert deleted(fake_node, "j") == parts
    fake_node.kill()
    fake_node.start()
    assert fake_node.pools().keys() == others.keys()
    assert fake_node.held_segments() == (0, 0)


def test_a_rank_takes_its_parts_and_a_part_goes_alone(host_node):
    leave_job(host_node)
    assert deleted(host_node, "j.cpu") == ["j.cpu"]
    assert deleted(host_node, "j.rank1") == ["j.rank1", "j.rank1.copies", "j.rank1.cpu"]
    lines = host_node.ctl("--json", "delete", "j.copies", "j").splitlines()
    assert [json.loads(line)["name"].rpartition("/")[2] for line in lines] == ["j", "j.copies"]
    assert not host_node.pools()


def test_a_jobs_name_serves_without_its_first_pool_and_for_one_tenant(host_node):
    root = host_node.root
    host_node.start("".join(f'tenants.{t}.socket_directory = "{root / t}"\n' for t in "ab"))
    for tenant in "ab":
        commands = job_pool("j", 1), job_pool("j", 1, "copies"), "close"
        host_node.actor(*commands, GPUMEMD_DIR=str(root / tenant))
    with refused("tenants a, b each have a pool 'j'; add --tenant"):
        host_node.ctl("delete", "j")
    assert deleted(host_node, "j", "--tenant", "a") == ["j.rank1", "j.rank1.copies"]
    assert [pool["name"].split("/")[1] for pool in host_node.status()["pools"]] == ["b", "b"]
    assert deleted(host_node, "tenants/b/pools/j") == ["j.rank1", "j.rank1.copies"]
    with refused("there is no pool 'j'"):
        host_node.ctl("delete", "j")


def test_another_job_under_a_ranks_name_does_not_take_its_parts(host_node):
    leave(host_node, "j", 1, "copies")
    leave(host_node, "j.rank1")
    assert deleted(host_node, "j.rank1") == ["j.rank1"]
    assert list(host_node.pools()) == ["j.rank1.copies"]


def test_a_first_pool_that_was_made_by_hand_takes_its_job(host_node):
    host_node.ctl("create", "j")
    leave_job(host_node)
    pools = host_node.pools()
    assert not pools["j"]["labels"]
    assert deleted(host_node, "j") == sorted(pools)
    assert not host_node.pools()


def test_one_holder_keeps_the_whole_job_unless_forced(host_node):
    leave_job(host_node)
    parts = sorted(host_node.pools())
    reader = host_node.opener("j.rank1.copies", "read_only")
    with refused(f"process {reader.pid} (node_actor) holds pool 'j.rank1.copies'"):
        host_node.ctl("delete", "j")
    assert sorted(host_node.pools()) == parts
    assert deleted(host_node, "j", "--force") == parts
    assert {name: pool["deleted"] for name, pool in host_node.pools().items()} == {
        "j.rank1.copies": True
    }
    assert reader("read w") == "0"
    reader("close")
    assert not host_node.pools()


def test_a_job_expires_whole_once_none_of_its_pools_is_held(host_node):
    holder = host_node.actor(job_pool("j", 0, "copies"))
    host_node.actor(job_pool("j") + " ttl=0.01", "close")
    host_node.actor("open later host durable ttl=0.02", "close")
    eventually(lambda: events(host_node, "POOL_EXPIRED"))
    assert sorted(host_node.pools()) == ["j", "j.copies"]
    holder("close")
    eventually(lambda: "j" not in host_node.pools())
    assert not host_node.pools()


def test_no_part_of_a_job_expires_alone(host_node):
    holder = host_node.actor(job_pool("j"))
    host_node.actor(job_pool("j", 1) + " ttl=0.01", job_pool("j", 0, "copies") + " ttl=0.01").exit()
    host_node.actor(job_pool("k") + " ttl=0.01", job_pool("k", 1) + " ttl=3600").exit()
    leave(host_node, "j.rank2")
    host_node.actor("open later host durable ttl=0.6", "close")
    eventually(lambda: events(host_node, "POOL_EXPIRED"))
    assert sorted(host_node.pools()) == ["j", "j.copies", "j.rank1", "j.rank2", "k", "k.rank1"]
    holder("close")
    eventually(lambda: "j" not in host_node.pools())
    assert sorted(host_node.pools()) == ["j.rank2", "k", "k.rank1"]


def test_host_pools_stay_put_when_a_job_leaves_its_gpu(fake_node):
    live = fake_node.actor(job_pool("j", device="cuda:0"))
    live.write("w", 7)
    copies = fake_node.actor(job_pool("j", 0, "copies"))
    report_safe_step(copies, 5)
    for actor in (live, copies):
        actor("close")
    for command in (["vacate"], ["wake", "j"], ["drain", "0"]):
        fake_node.ctl(*command)
        assert fake_node.pools()["j.copies"]["state"] == "POOL_STATE_AWAKE"
        assert safe_steps(fake_node) == {"j": "5", "j.copies": "5"}
    assert fake_node.actor(job_pool("j", device="cuda:1"))("read w") == "7"
    with refused("lies on host"):
        fake_node.actor(job_pool("j", 0, "copies", device="cuda:1"))
    devices = {name: pool["device"] for name, pool in fake_node.pools().items()}
    assert devices == {"j": FAKE_UUIDS[1], "j.copies": "host"}


def test_a_full_host_budget_names_the_sizes_and_the_remedy(host_node):
    host_node.start("host_budget = '8MiB'")
    copies = host_node.actor(job_pool("j", 0, "copies"), f"create first {6 * MIB}")
    with refused(
        "6 MiB more does not fit in the host budget of 8 MiB, of which 6 MiB is in use; "
        "delete a pool (see `gpumemctl pools`) or raise `host_budget`"
    ):
        copies(f"create second {6 * MIB}")


def test_the_safe_step_is_the_least_of_the_ranks(host_node):
    host_node.actor("open plain host durable")
    assert "SAFE STEP" not in host_node.ctl("pools")
    first, second = (host_node.actor(job_pool("j", rank, "copies")) for rank in (0, 1))
    leave(host_node, "j")
    report_safe_step(first, 0)
    assert set(safe_steps(host_node).values()) == {None}
    committed = int(time.time()) - 3 * 3600
    report_safe_step(second, 40, committed * SECOND)
    assert safe_steps(host_node)["j"] == "0"

    report_safe_step(first, 41)
    expected = {"plain": None, "j": "40", "j.copies": "40", "j.rank1.copies": "40"}
    assert safe_steps(host_node) == expected
    shown = host_node.pools()["j"]["safeStep"]["commitTime"]
    assert dt.datetime.fromisoformat(shown).timestamp() == committed
    assert re.search(r"^j .* awake,durable +40 \(3h ago\) +idle", host_node.ctl("pools"), re.M)

    first.kill()
    second.kill()
    host_node.kill()
    host_node.start()
    assert safe_steps(host_node) == expected


def test_the_safe_step_is_unknown_while_a_rank_cannot_say(host_node):
    copies = host_node.actor(job_pool("j", 0, "copies"))
    report_safe_step(copies, 3)
    copies("close")
    for how in ([], ["--discard"]):
        assert safe_steps(host_node) == {"j.copies": "3"}
        host_node.ctl("sleep", "j.copies", *how)
        assert safe_steps(host_node) == {"j.copies": None}
        host_node.ctl("wake", "j.copies")

    copies(job_pool("j", 0, "copies"))
    report_safe_step(copies, 3)
    assert safe_steps(host_node) == {"j.copies": "3"}
    leave(host_node, "j", 1)
    assert safe_steps(host_node)["j.copies"] is None
    short = host_node.actor(job_pool("j", 1, "copies"))
    short.write("run/status", 1, size=23)
    assert safe_steps(host_node)["j.copies"] is None


@pytest.mark.parametrize("nanos", [-(2**63), 2**63 - 1])
def test_any_words_give_a_valid_report(host_node, nanos):
    copies = host_node.actor(job_pool("j", 0, "copies"), "create run/status 24")
    copies(f"store run/status -1 {nanos} -1")
    safe = host_node.pools()["j.copies"]["safeStep"]
    assert int(safe["step"]) == 2**64 - 2
    assert 0 <= dt.datetime.fromisoformat(safe["commitTime"]).timestamp() <= time.time()
    assert f"{2**64 - 2} (" in host_node.ctl("status")
