"""Each command of gpumemctl, as an operator types it."""

import json
import os
import pty
import re
import select
import socket
import subprocess

import pytest
from admin_harness import HOSTILE_NAMES, events, refused, report, run
from node_harness import FAKE_UUIDS, MIB, PATIENCE, eventually, kill_and_wait

ME = f"uid-{os.geteuid()}"
TWO_TENANTS = "[tenants.red]\n[tenants.blue]\nquota.host = '8MiB'\n"


def row(text, first):
    """The cells of the first line of a table that starts with that cell."""
    rows = (re.split(r"  +", line) for line in text.splitlines())
    return next(cells for cells in rows if cells[0] == first)


def background(node, *arguments, **options):
    command = [node.bin_dir / "gpumemctl", *arguments]
    return subprocess.Popen(command, env=node.environment, bufsize=0, **options)


def read_until(descriptor, words):
    seen = b""
    while words not in seen:
        assert select.select([descriptor], [], [], PATIENCE)[0], seen
        more = os.read(descriptor, 4096)
        assert more, seen
        seen += more
    return seen


def test_status_shows_who_holds_what(node):
    writer = node.opener("weights", "durable")
    writer.write("w", 1, 4 * MIB)
    reader = node.opener("weights", "read_only")
    text = node.ctl("status")
    holders = f"{writer.pid} node_actor (writer), {reader.pid} node_actor (reader)"
    assert row(text, "weights")[3:] == ["4 MiB", "1", "awake,durable", holders]
    assert row(text, str(reader.pid))[2:] == ["node_actor", ME, "4 MiB", "weights"]
    status = node.status()
    assert status["node"]["pid"] == node.daemon.pid
    assert status["node"]["clientCount"] == 2
    assert [tenant["name"] for tenant in status["tenants"]] == [f"tenants/{ME}"]
    assert status["pools"] == report(node, "pools")["pools"]
    assert status["devices"][-1]["spareBytes"] == "0"


def test_usage_bars_show_the_share_of_the_limit(host_node):
    host_node.start("host_budget = '16MiB'\ndefaults.quota.host = '8MiB'")
    host_node.opener().write("w", 1, 4 * MIB)
    text = host_node.ctl("status")
    assert row(text, "host")[3:7] == ["4 MiB", "16 MiB", f"[{'#' * 5}{'.' * 15}]", "25%"]
    assert row(text, ME)[2:6] == ["4 MiB", "8 MiB", f"[{'#' * 10}{'.' * 10}]", "50%"]
    assert f"[{'#' * 20}] 200%" in host_node.ctl("quota", ME, "host", "2Mi")


def test_status_shows_what_a_tenants_records_take(host_node):
    host_node.opener().write("w", 1)
    [tenant] = host_node.status()["tenants"]
    taken, limit = row(host_node.ctl("status"), ME)[-1].split("/")
    number, unit = taken.split()
    assert float(number) * {"B": 1, "KiB": 1024}[unit] == pytest.approx(
        int(tenant["recordBytes"]), rel=0.05
    )
    assert limit == "1 GiB"


def test_top_prints_frames_to_a_pipe(host_node):
    assert host_node.ctl("top").count("\nDEVICE ") == 1
    frames = host_node.ctl("top", "--json", "--count", "3", "--interval", "10ms").splitlines()
    assert [json.loads(frame)["node"]["poolCount"] for frame in frames] == [0, 0, 0]
    with refused("--interval must lie between"):
        host_node.ctl("top", "--interval", "never")


def test_top_redraws_a_terminal_and_sits_out_a_restart(host_node):
    ours, theirs = pty.openpty()
    with background(host_node, "top", "--interval", "50ms", stdout=theirs) as top:
        try:
            assert read_until(ours, b"DEVICE").startswith(b"\x1b[H")
            host_node.kill()
            read_until(ours, b"no gpumemd runs")
            host_node.start()
            host_node.ctl("create", "newcomer")
            read_until(ours, b"newcomer")
        finally:
            top.kill()
            os.close(ours)
            os.close(theirs)


def test_created_pool_is_the_one_that_the_users_programs_open(host_node):
    host_node.start(f"[tenants.mine]\nusers = [{os.geteuid()}]\n[tenants.guest]")
    options = ["--label", "job=a=b", "--share", "guest", "--ttl", "2 days"]
    pool = report(host_node, "create", *options, "p")
    assert pool["name"] == "tenants/mine/pools/p"
    assert (pool["labels"], pool["sharedWith"]) == ({"job": "a=b"}, ["guest"])
    assert (pool["ttl"], pool["durable"]) == ("172800s", True)
    host_node.opener("p").write("w", 1)
    assert [pool["tensorCount"] for pool in report(host_node, "pools")["pools"]] == [1]


def test_pools_filters(fake_node):
    fake_node.start(TWO_TENANTS)
    assert fake_node.ctl("pools") == "no pools\n"
    assert report(fake_node, "pools") == {"pools": []}
    fake_node.ctl("create", "a", "--device", "0", "--tenant", "red", "--label", "job=1")
    fake_node.ctl("create", "b", "--device", "host", "--tenant", "red", "--label", "job=2")
    fake_node.ctl("create", "c", "--device", "host", "--tenant", "blue", "--label", "job=1")

    def listed(*options):
        return "".join(pool["name"][-1] for pool in report(fake_node, "pools", *options)["pools"])

    assert listed("--tenant", "red") == "ab"
    assert listed("--device", "host") == "bc"
    assert listed("--label", "job=1") == "ac"
    assert listed("--label", "job=1", "--device", "host") == "c"


def test_tensors_lists_past_the_first_page(host_node):
    writer = host_node.opener()
    assert host_node.ctl("tensors", "p") == "no tensors\n"
    names = [f"t{i}" for i in range(1001)]
    for name in names:
        writer(f"create {name} 2048")
    assert [tensor["name"] for tensor in report(host_node, "tensors", "p")["tensors"]] == names
    assert row(host_node.ctl("tensors", "p"), "t1000")[1:4] == ["uint8", "[2048]", "2 KiB"]


def test_ambiguous_pool_needs_its_tenant(host_node):
    host_node.start(TWO_TENANTS)
    for tenant in ("red", "blue"):
        host_node.ctl("create", "p", "--tenant", tenant)
    with refused("tenants red, blue each have a pool 'p'; add --tenant"):
        host_node.ctl("delete", "p")
    assert host_node.ctl("delete", "p", "--tenant", "blue") == "deleted tenants/blue/pools/p\n"
    assert report(host_node, "delete", "tenants/red/pools/p") == {"name": "tenants/red/pools/p"}
    assert not host_node.pools()


def test_mistyped_name_deletes_nothing(host_node):
    host_node.ctl("create", "a")
    host_node.ctl("create", "b")
    with refused("there is no pool 'typo'"):
        host_node.ctl("delete", "a", "typo", "b")
    assert host_node.pools().keys() == {"a", "b"}
    host_node.ctl("delete", "a", "b", "a")
    assert not host_node.pools()


def test_delete_names_the_holder_and_force_leaves_it_its_memory(host_node):
    writer = host_node.opener("p", "durable")
    writer.write("w", 7)
    with refused(f"process {writer.pid} (node_actor) holds pool 'p'"):
        host_node.ctl("delete", "p")
    host_node.ctl("delete", "p", "--force")
    assert "deleted" in row(host_node.ctl("pools"), "p")[5]
    assert writer("read w") == "7"
    writer.exit()
    eventually(lambda: not host_node.pools())


def test_device_is_named_by_uuid_prefix_or_index(fake_node):
    second = FAKE_UUIDS[1]
    for number, text in enumerate(["1", second, second.upper(), second[4:], f"devices/{second}"]):
        assert report(fake_node, "create", f"p{number}", "--device", text)["device"] == second
    for options, words in [
        (["--device", "GPU-fa4e"], "'GPU-fa4e' fits several devices"),
        (["--device", "2"], f"there is no device '2'; name one of {FAKE_UUIDS[0]} (0), "),
        ([], "add --device"),
    ]:
        with refused(words):
            fake_node.ctl("create", "q", *options)


def test_index_is_nvidia_smis_whatever_the_daemon_sees(fake_node):
    fake_node.environment["CUDA_VISIBLE_DEVICES"] = "1"
    fake_node.start()
    with refused("there is no device '0'"):
        fake_node.ctl("drain", "0")
    assert report(fake_node, "create", "p", "--device", "GPU-fa")["device"] == FAKE_UUIDS[1]
    assert report(fake_node, "drain", "1")["name"] == f"devices/{FAKE_UUIDS[1]}"


def test_quota_binds_outlives_a_restart_and_resets(fake_node):
    def quota(*arguments):
        (tenant,) = report(fake_node, "quota", *arguments)["tenants"]
        return int(tenant["usage"][0]["quotaBytes"])

    assert quota(ME) == 256 * MIB
    assert quota(ME, "0", "25%") == 64 * MIB
    assert quota(ME, "0", "4 MiB") == 4 * MIB
    fake_node.kill()
    fake_node.start()
    assert quota() == 4 * MIB
    writer = fake_node.opener()
    with refused("gpumemctl quota"):
        writer.write("w", 1, 6 * MIB)
    assert quota(ME, "0", "--reset") == 256 * MIB
    writer.write("w", 1, 6 * MIB)


def test_sleep_wake_and_discard(gpu_node):
    writer = gpu_node.opener("p", "durable")
    writer.write("w", 7, 4 * MIB)
    with refused(f"process {writer.pid} (node_actor) did not reach a safe point"):
        gpu_node.ctl("sleep", "p", "--timeout", "0s")
    writer.exit()
    assert "is asleep; copied 4 MiB in " in gpu_node.ctl("sleep", "p")
    assert (gpu_node.charged_bytes(), gpu_node.charged_bytes(host=True)) == (0, 4 * MIB)
    woken = report(gpu_node, "wake", "p")
    assert woken["pool"]["state"] == "POOL_STATE_AWAKE"
    assert int(woken["transfer"]["sizeBytes"]) == 4 * MIB
    reader = gpu_node.opener("p", "read_only")
    assert reader("read w") == "7"
    reader.exit()
    assert gpu_node.ctl("sleep", "p", "--discard").endswith("/p is discarded\n")
    assert (gpu_node.charged_bytes(), gpu_node.charged_bytes(host=True)) == (0, 0)


def test_drain_closes_the_gpu_until_undone(fake_node):
    fake_node.start("spares = ['2MiB']")
    writer = fake_node.opener("p", "durable")
    writer.write("w", 7)
    writer.exit()
    assert "is drained" in fake_node.ctl("drain", "0")
    fake_node.assert_gpu_is_let_go()
    assert row(fake_node.ctl("status"), FAKE_UUIDS[0])[-1] == "drained"
    assert "is drained, and was not examined" in fake_node.ctl("doctor")
    assert not fake_node.gpus.is_open(0)
    with refused("drain --undo"):
        fake_node.ctl("create", "q", "--device", "0")
    assert not report(fake_node, "drain", "--undo", "0")["draining"]
    assert fake_node.opener("p")("read w") == "7"


def test_events_follow_until_the_daemon_stops(host_node):
    host_node.ctl("create", "early")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with background(host_node, "events", "--follow", **pipes) as follower:
        try:
            read_until(follower.stdout.fileno(), b"pools/early")
            host_node.ctl("delete", "early")
            read_until(follower.stdout.fileno(), f"POOL_FREED  tenants/{ME}/pools/early".encode())
            host_node.start()
            assert follower.wait(PATIENCE) == 1
            assert b"the daemon has stopped" in follower.stderr.read()
        finally:
            follower.kill()


def test_bad_input_names_cause_and_remedy(host_node):
    host_node.ctl("create", "p")
    for arguments, words in [
        (["create", "p"], "exists; delete it, or choose another name"),
        (["create", "x" * 256], "must have 1 to 255 bytes"),
        (["create", b"\xff"], "must be UTF-8"),
        (["create", "q", "--tenant", "nobody"], "there is no tenant nobody"),
        (["create", "q", "--tenant", "uid-007"], "there is no tenant uid-007"),
        (["create", "q", "--label", "job"], "--label takes KEY=VALUE"),
        (["create", "q", "--share", "a b"], "cannot name a tenant"),
        (["create", "q", "--ttl", "5"], "'5' is not a duration"),
        (["create", "q", "--ttl", "0s"], "must be positive"),
        (["quota", ME, "host"], "either SIZE or --reset"),
        (["quota", ME, "host", "1GiB", "--reset"], "either SIZE or --reset"),
        (["quota", ME, "host", "1,5GiB"], "no comma"),
        (["sleep", "p", "--timeout", "2h"], "1h at most"),
        (["wake", "q"], "`gpumemctl pools` lists"),
        (["drain", "host"], "only a GPU can be drained"),
        (["status", "--dir", host_node.root / "none"], "start one with `gpumemctl up`"),
    ]:
        done = run(host_node, "gpumemctl", *arguments)
        assert (done.returncode, done.stdout) == (1, ""), arguments
        assert words in done.stderr
    assert host_node.pools().keys() == {"p"}


@pytest.mark.parametrize("arguments", [[], ["snooze"], ["delete"], ["top", "--count", "0"]])
def test_bad_usage_exits_with_2(host_node, arguments):
    done = run(host_node, "gpumemctl", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--help" in done.stderr


def test_report_that_cannot_be_written_is_a_failure(host_node):
    with open("/dev/full", "w") as full, background(host_node, "status", stdout=full) as status:
        assert status.wait(PATIENCE) == 1


def test_hostile_names_stay_text(host_node):
    for name in HOSTILE_NAMES:
        host_node.ctl("create", "--label", f"k={name}", name)
    logged = [
        re.fullmatch(r'time=\S+ level=info event=POOL_CREATED resource=(".*") message="on host"', s)
        for s in host_node.log().splitlines()
        if "POOL_CREATED" in s
    ]
    resources = [f"tenants/{ME}/pools/{name}" for name in HOSTILE_NAMES]
    assert [json.loads(line[1]) for line in logged] == resources
    assert [event["resource"] for event in events(host_node, "POOL_CREATED")] == resources
    host_node.kill()
    host_node.start()
    labels = {name: pool["labels"]["k"] for name, pool in host_node.pools().items()}
    assert labels == {name: name for name in HOSTILE_NAMES}
    table = host_node.ctl("pools")
    assert all(row(table, name)[1] == ME for name in HOSTILE_NAMES)
    assert {path.name for path in host_node.root.iterdir()} == {"log", "run"}
    host_node.ctl("delete", *HOSTILE_NAMES)
    assert not host_node.pools()


def test_nothing_controls_the_terminal(host_node):
    nasty = "a\x1b[2J\u202eb"
    disguise = host_node.root / nasty
    disguise.symlink_to(host_node.bin_dir / "node_actor")
    shell = ["sh", "-c", 'exec "$0"', disguise]
    holder = host_node.opener(prefix=shell)
    assert r"a\x1b[2J" in row(host_node.ctl("status"), str(holder.pid))[2]
    for arguments in [
        ["status"],
        ["events"],
        ["delete", "p"],
        ["create", nasty],
        ["tensors", nasty],
        ["quota", nasty],
        ["drain", nasty],
        ["doctor", "--dir", host_node.root / f"{nasty}.d"],
        [nasty],
    ]:
        done = run(host_node, "gpumemctl", *arguments)
        assert r"a\x1b[2J\xe2\x80\xaeb" in done.stdout + done.stderr, arguments
        assert not {"\x1b", "\u202e"} & set(done.stdout + done.stderr), arguments


def test_up_twice_leaves_one_daemon(host_node):
    assert "already runs" in host_node.ctl("up")
    assert report(host_node, "up")["pid"] == host_node.daemon.pid
    second = run(host_node, "gpumemd")
    assert second.returncode == 1
    assert f"another gpumemd (process {host_node.daemon.pid})" in second.stderr
    with refused("add --takeover"):
        host_node.ctl("up", "--config", host_node.root / "other.toml")


def test_racing_ups_agree_on_one_daemon(host_node):
    host_node.stop()
    racers = [background(host_node, "up", "--json", stdout=subprocess.PIPE) for _ in range(4)]
    answers = [racer.communicate(timeout=PATIENCE)[0] for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * 4
    assert len({json.loads(answer)["pid"] for answer in answers}) == 1


def test_up_replaces_stale_sockets_at_a_long_path(host_node):
    host_node.stop()
    for name in ("admin.sock", "fd.sock", "client.sock", "keeper.sock"):
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(host_node.directory / name))
    long_path = host_node.directory.rename(host_node.root / ("d" * 200))
    host_node.environment["GPUMEMD_DIR"] = str(long_path)
    host_node.ctl("up")
    host_node.opener().write("w", 1)
    assert host_node.status()["node"]["directory"] == str(long_path)


def test_down_refuses_to_lose_pools_even_parked_ones(host_node):
    writer = host_node.opener("p", "durable")
    writer.write("w", 7)
    writer.exit()
    keeper = host_node.keeper_pid()
    with refused("1 pool(s) would be lost, 'p' among them"):
        host_node.ctl("down")
    host_node.kill()
    with refused("add --force"):
        host_node.ctl("down")
    assert host_node.opener("p")("read w") == "7"
    pidfd = os.pidfd_open(keeper)
    assert "has stopped" in host_node.ctl("down", "--force")
    assert select.select([pidfd], [], [], 0)[0]
    os.close(pidfd)
    assert not list(host_node.directory.glob("*.sock"))
    assert "no gpumemd runs" in host_node.ctl("down")


def test_up_reports_pools_that_were_lost(host_node):
    host_node.opener("p", "durable").write("w", 7)
    keeper = host_node.keeper_pid()
    host_node.kill()
    kill_and_wait(keeper)
    assert f"lost with the last daemon and its keeper: tenants/{ME}/pools/p" in host_node.ctl("up")
    assert "1 pool(s) were lost" in host_node.ctl("doctor")


def test_up_takeover_keeps_the_pools(host_node):
    writer = host_node.opener()
    writer.write("w", 7)
    old, host_node.daemon = host_node.daemon, None
    assert report(host_node, "up", "--takeover")["pid"] != old.pid
    assert old.wait(PATIENCE) == 0
    assert host_node.opener("p", "read_only")("read w") == "7"
