"""The configuration file, through the daemon. config_test.cc has the parser's cases."""

import copy
import os
import re
import shutil
import stat

import pytest
from admin_harness import manual, refused, reload, report, run
from node_harness import MIB

OLD = "defaults.quota.host = '4MiB'\n"


def host_quota(node):
    (tenant,) = report(node, "quota", f"uid-{os.geteuid()}")["tenants"]
    return int(tenant["usage"][0]["quotaBytes"])


def test_check_config_prints_the_settings_and_starts_nothing(host_node):
    host_node.stop()
    (host_node.root / "a.toml").write_text("host_budget = '1.5 gi'\ntenants.a.socket_directory='s'")
    done = run(host_node, "gpumemd", "--check-config", "--config", "a.toml", cwd=host_node.root)
    assert (done.returncode, done.stderr) == (0, "")
    assert 'host_budget = "1536MiB"' in done.stdout
    assert f'socket_directory = "{host_node.root.resolve()}/s"' in done.stdout
    assert not (host_node.root / "s").exists()
    assert not list(host_node.directory.glob("*.sock"))


def test_mistake_stops_check_start_and_takeover_with_its_line(host_node):
    path = host_node.root / "bad.toml"
    path.write_text("# Limits.\n[defaults]\nmax_pool = 3\n")
    for command in (["gpumemd", "--check-config"], ["gpumemd"], ["gpumemctl", "up", "--takeover"]):
        done = run(host_node, *command, "--config", path)
        assert done.returncode == 1
        assert f"{path}:3: defaults.max_pool: unknown key" in done.stderr
        assert "max_pools" in done.stderr
    assert host_node.status()["node"]["pid"] == host_node.daemon.pid


def test_up_takes_a_relative_path(host_node):
    host_node.stop()
    (host_node.root / "a.toml").write_text(OLD)
    assert (
        run(host_node, "gpumemctl", "up", "--config", "a.toml", cwd=host_node.root).returncode == 0
    )
    assert host_quota(host_node) == 4 * MIB


def test_successor_keeps_the_configuration_until_down(host_node):
    host_node.start(OLD)
    host_node.ctl("create", "p")
    host_node.kill()
    assert "config.toml" in run(host_node, "gpumemctl", "up").stderr
    assert host_quota(host_node) == 4 * MIB
    host_node.ctl("up", "--takeover")
    assert host_quota(host_node) == 4 * MIB
    host_node.stop()
    host_node.ctl("up")
    assert host_quota(host_node) > 4 * MIB


def test_parked_pools_can_be_freed_without_their_configuration(host_node):
    host_node.start(OLD)
    host_node.opener("p", "durable").write("w", 1)
    host_node.kill()
    (host_node.root / "config.toml").unlink()
    with refused("config.toml"):
        host_node.ctl("up")
    assert "has stopped" in host_node.ctl("down", "--force")


def test_reload_applies_to_a_connected_client(host_node):
    host_node.start(OLD)
    writer = host_node.opener()
    with refused("quota"):
        writer.write("w", 1, 6 * MIB)
    assert reload(host_node, "defaults.quota.host = '8 Mi'")["kind"] == "CONFIG_RELOADED"
    writer.write("w", 1, 6 * MIB)


def test_reload_changes_sockets_the_admin_group_and_the_log_level(host_node):
    admin = host_node.directory / "admin.sock"
    host_node.start(OLD)
    assert stat.S_IMODE(admin.stat().st_mode) == 0o600
    reload(
        host_node,
        f"log_level = 'error'\nadmin.group = {os.getegid()}\ntenants.a.socket_directory = 'a'",
    )
    assert stat.S_IMODE(admin.stat().st_mode) == 0o660
    host_node.opener(GPUMEMD_DIR=str(host_node.root / "a"))
    assert host_node.pools()["p"]["name"] == "tenants/a/pools/p"
    assert "POOL_CREATED" not in host_node.log()
    reload(host_node, OLD)
    assert stat.S_IMODE(admin.stat().st_mode) == 0o600
    assert not list((host_node.root / "a").iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_only_the_admin_group_administers(host_node):
    host_node.start(OLD)
    # The build may lie where that user cannot enter.
    outsider = copy.copy(host_node)
    outsider.bin_dir = host_node.root
    for program in ("gpumemd", "gpumemctl"):
        shutil.copy(host_node.bin_dir / program, outsider.bin_dir)
    become = ["setpriv", "--reuid=4242", "--regid=4242", "--groups=4343"]
    for command in ("pools", "down"):
        done = run(outsider, "gpumemctl", command, prefix=become)
        assert (done.returncode, "join its admin group" in done.stderr) == (1, True)
    found = run(outsider, "gpumemctl", "doctor", prefix=become).stdout
    assert re.findall(r"FAILED +(\w+)", found) == ["daemon"]
    reload(host_node, "admin.group = 4343")
    assert run(outsider, "gpumemctl", "pools", prefix=become).stdout == "no pools\n"


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("idle_sleep = 'soon'", "config.toml:2: idle_sleep: 'soon' is not a duration"),
        ("[tenants", "config.toml:2: '[tenants' is not TOML"),
        ("metrics.address = '127.0.0.1:1'", "--takeover"),
        ("tenants.a.socket_directory = 'a'\ntenants.b.socket_directory = 'log/b'", "cannot create"),
        (None, "is empty"),
    ],
)
def test_bad_reload_keeps_the_old_configuration(host_node, rest, words):
    host_node.start(OLD)
    event = reload(host_node, "" if rest is None else f"defaults.quota.host = '8MiB'\n{rest}")
    assert event["kind"] == "CONFIG_REFUSED"
    assert words in event["message"]
    assert "level=error event=CONFIG_REFUSED" in host_node.log()
    assert host_quota(host_node) == 4 * MIB
    assert not list(host_node.root.glob("a/*.sock"))


def test_manuals_examples_are_valid(host_node):
    examples = re.findall(r"```toml\n(.*?)```", manual("configuration.md"), re.DOTALL)
    assert examples
    for example in examples:
        (host_node.root / "a.toml").write_text(example)
        done = run(host_node, "gpumemd", "--check-config", "--config", host_node.root / "a.toml")
        # The TLS files are opened only once all else has passed.
        assert done.returncode == 0 or "admin.tcp.certificate: cannot read" in done.stderr
