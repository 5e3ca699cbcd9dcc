"""The chart's own commands keep the pools through crashes and upgrades."""

import functools
import json
import re
import signal
import subprocess

import pytest
from helm_chart import example_pod, render
from node_harness import MIB, PATIENCE, RefusedError, eventually, open_files
from tenant_client import BusyClient, tenant_actor

TENANTS = {
    "research": {"namespaces": ["research"]},
    "serving": {"namespaces": ["serving"], "quota": {"host": "4Mi"}},
}


@functools.cache
def revision(**values):
    return render(tenants=TENANTS, **values)


def prepared(machine, component, **values):
    objects = revision(**values)
    machine.bind(objects)
    name = {"daemon": "gpumemd", "keeper": "gpumemd-keeper"}[component]
    return machine.prepare(objects[f"DaemonSet/{name}"]["spec"]["template"])


def started(machine, component, **values):
    return prepared(machine, component, **values).start().await_ready()


def report(daemon, command):
    done = daemon.exec("gpumemctl", command, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def keeper_is_standalone(daemon):
    return "\ngpumemd_keeper_standalone 1\n" in daemon.get("/metrics", "metrics")


def segments_in(container):
    files = open_files(container.pid)
    return sorted(name for name in files if "memfd:gpumemd" in name or "nvidia-memory" in name)


def check_that_the_keeper_has_it_all(client, daemon, keeper):
    client.await_progress()
    eventually(lambda: keeper_is_standalone(daemon))
    daemon.crash()
    daemon.start().await_ready()
    client.check_from_a_new_process()
    assert not report(daemon, "status")["node"].get("lostPools")
    assert segments_in(keeper) == segments_in(daemon) != []


@pytest.mark.parametrize("order", [("keeper", "daemon"), ("daemon", "keeper")], ids="-".join)
def test_pools_outlive_the_daemons_container_whichever_pod_began(machine, order):
    pods = {component: started(machine, component) for component in order}
    with BusyClient(machine) as client:
        check_that_the_keeper_has_it_all(client, **pods)


def test_without_the_keepers_pod_they_do_not(machine):
    daemon = started(machine, "daemon")
    assert not keeper_is_standalone(daemon)
    with tenant_actor(machine) as actor:
        actor("open job host durable")
        actor.write("w", 1)
    daemon.crash()
    daemon.start().await_ready()
    assert report(daemon, "status")["node"]["lostPools"] == ["tenants/research/pools/job"]


def test_rolling_upgrades_of_both_at_once(machine):
    old = [started(machine, "keeper"), started(machine, "daemon")]
    with BusyClient(machine) as client:
        for budget in (1, 2, 3):
            new = [prepared(machine, "keeper")]
            new.append(prepared(machine, "daemon", hostBudget=f"{budget}Gi"))
            for container in new[:: (-1) ** budget]:
                container.start()
            for container in new:
                container.await_ready()
            client.await_progress()
            eventually(lambda keeper=old[0]: not segments_in(keeper))
            for container in old:
                # If it ended, the kubelet would start it again, and it would take over again.
                assert container.running()
                assert not container.passes("livenessProbe")
                assert not segments_in(container)
                container.terminate()
            old = new
        keeper, daemon = old
        check_that_the_keeper_has_it_all(client, daemon, keeper)
    devices = {device["name"]: device for device in report(daemon, "status")["devices"]}
    assert int(devices["devices/host"]["capacityBytes"]) == 3 << 30


def test_keeper_is_upgraded_while_no_daemon_runs(machine):
    old, daemon = started(machine, "keeper"), started(machine, "daemon")
    with BusyClient(machine) as client:
        daemon.terminate()
        keeper = started(machine, "keeper")
        old.terminate()
        check_that_the_keeper_has_it_all(client, started(machine, "daemon"), keeper)


def test_daemon_stands_in_for_a_crashed_keeper_until_it_is_back(machine):
    keeper, daemon = started(machine, "keeper"), started(machine, "daemon")
    with BusyClient(machine) as client:
        keeper.crash()
        client.await_progress()
        assert not keeper_is_standalone(daemon)
        check_that_the_keeper_has_it_all(client, daemon, keeper.start().await_ready())


def test_refused_configuration_leaves_the_old_daemon_serving(machine):
    keeper, old = started(machine, "keeper"), started(machine, "daemon")
    with BusyClient(machine) as client:
        new = prepared(machine, "daemon", hostBudget="150%").start()
        assert new.process.wait(PATIENCE) == 1
        assert "host_budget" in new.log()
        assert old.passes("livenessProbe")
        check_that_the_keeper_has_it_all(client, old, keeper)


def test_old_pods_take_over_again_when_restarted_after_their_successors_have_gone(machine):
    keeper, daemon = started(machine, "keeper"), started(machine, "daemon")
    with BusyClient(machine) as client:
        for component, old in (("daemon", daemon), ("keeper", keeper)):
            started(machine, component).terminate()
            assert not old.passes("livenessProbe")
            old.terminate()
            old.start().await_ready()
        check_that_the_keeper_has_it_all(client, daemon, keeper)


def test_client_waits_for_an_empty_daemons_next_pod(machine):
    keeper, daemon = started(machine, "keeper"), started(machine, "daemon")
    daemon.terminate()
    assert keeper.passes("livenessProbe")
    with tenant_actor(machine) as actor:
        assert actor("gpus").isdigit()
        actor.send("open job host")
        started(machine, "daemon")
        actor.result()


def test_sleeping_pool_outlives_the_container_that_copied_it(machine):
    if not machine.gpus:
        pytest.skip("the fake driver needs a build with CUDA's headers")
    started(machine, "keeper")
    daemon = started(machine, "daemon")
    with tenant_actor(machine) as actor:
        actor("open job cuda:0 durable")
        actor.write("w", 7)
        actor("close")
        eventually(lambda: daemon.exec("gpumemctl", "sleep", "job").returncode == 0)
        assert machine.gpus.used_bytes() == 0
        daemon.crash()
        daemon.start().await_ready()
        actor("open job cuda:0 durable")
        assert actor("read w") == "7"


def test_upgrade_that_hides_the_gpus_loses_no_pool(machine):
    if not machine.gpus:
        pytest.skip("the fake driver needs a build with CUDA's headers")
    started(machine, "keeper")
    old = started(machine, "daemon")
    with tenant_actor(machine) as actor:
        actor("open job cuda:0 durable")
        actor.write("w", 7)
        actor("close")
        gpus, machine.gpus = machine.gpus, None
        refused = prepared(machine, "daemon").start()
        eventually(lambda: not refused.running())
        assert "the running daemon stays" in refused.log() and old.passes("readinessProbe")
        old.terminate()
        blind = started(machine, "daemon", idleSleep="1ms")
        machine.gpus = gpus
        assert blind.exec("gpumemctl", "sleep", "job").returncode == 1
        assert "waits for its GPU" in blind.exec("gpumemctl", "pools").stdout  # It is not idle.
        assert blind.passes("livenessProbe"), blind.log()
        started(machine, "daemon")
        actor("open job cuda:0 durable")
        assert actor("read w") == "7"


def test_daemon_whose_driver_is_late_is_alive_but_not_ready(machine):
    if not machine.gpus:
        pytest.skip("the fake driver needs a build with CUDA's headers")
    started(machine, "keeper")
    daemon = started(machine, "daemon")
    daemon.terminate()
    late = machine.gpus.directory / "not-ready"
    late.touch()
    late.chmod(0o666)
    daemon.start()
    eventually(lambda: daemon.passes("startupProbe"))
    assert (daemon.passes("livenessProbe"), daemon.passes("readinessProbe")) == (True, False)
    late.unlink()
    eventually(lambda: daemon.passes("readinessProbe"))


def test_claim_decides_the_tenant_and_the_hosts_users_are_kept_out(machine):
    started(machine, "keeper")
    daemon = started(machine, "daemon")
    with tenant_actor(machine) as research, tenant_actor(machine, "serving") as serving:
        research("open job host")
        research.write("w", 1, 8 * MIB)
        serving("open job host")
        assert serving("list") == ""
        with pytest.raises(RefusedError, match="quota"):
            serving.write("w", 1, 8 * MIB)
    sockets = machine.claims["gpumemd-research"]
    assert sorted(path.name for path in sockets.iterdir()) == ["client.sock", "fd.sock"]
    listing = subprocess.run(["ls", sockets], user=1000, capture_output=True, check=False)
    assert b"Permission denied" in listing.stderr
    checks = report(daemon, "doctor")["checks"]
    assert [c["verdict"] for c in checks if c["name"] == "permissions"] == ["VERDICT_OK"]


@pytest.mark.slow
def test_example_job_ends_as_an_unbroken_one_does(cpu_machine):
    started(cpu_machine, "keeper")
    daemon = started(cpu_machine, "daemon")

    def job(name):
        pod = example_pod()
        options = ["--steps=1500", f"--snapshot=/snapshots/{name}.safetensors"]
        pod["spec"]["containers"][0]["args"] += options
        return cpu_machine.prepare_example(pod).start()

    def last_loss(container):
        assert container.process.wait(3 * PATIENCE) == 0, container.log()
        return re.search(r"step 1499 loss (\S+)", container.log())[1]

    broken = job("broken")
    eventually(lambda: not broken.running() or "step 200 " in broken.log())
    assert broken.running(), broken.log()
    broken.signal(signal.SIGSTOP)
    daemon.crash()
    broken.crash()
    daemon.start().await_ready()
    # So that only the pool can bring it back.
    (cpu_machine.claims["train-snapshots"] / "broken.safetensors").unlink(missing_ok=True)
    loss = last_loss(broken.start())
    first, second = map(int, re.findall(r"starting at step (\d+)", broken.log()))
    # A stop inside an update goes back to a host copy, and the snapshot of step 150 made one.
    assert first == 0 and second >= 150
    assert loss == last_loss(job("unbroken"))
    assert not report(daemon, "pools").get("pools")
