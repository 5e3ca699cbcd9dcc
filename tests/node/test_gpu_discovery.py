"""Which GPUs a daemon serves: a driver that starts late, MIG mode, and none at all."""

import shutil
import urllib.error
import urllib.request

import pytest
from admin_harness import checks, events, raise_gpu_error, reserved_address, run
from node_harness import FAKE_UUIDS, MIB, PATIENCE, RefusedError, eventually
from test_grpcurl import call


@pytest.fixture
def address():
    with reserved_address() as address:
        yield address


def is_ready(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{address}/ready", timeout=PATIENCE):
            return True
    except urllib.error.HTTPError as error:
        error.close()
        return False


def served(node):
    return [device["index"] for device in node.status()["devices"] if "index" in device]


def restart_before_the_driver(node, config=None):
    """Returns the file whose removal lets CUDA start."""
    node.kill()
    late = node.gpus.directory / "not-ready"
    late.touch()
    node.start(config)
    return late


@pytest.mark.parametrize("nvml", [True, False])
def test_daemon_is_not_ready_until_cuda_starts_and_keeps_the_pools(fake_node, address, nvml):
    writer = fake_node.opener(options="durable")
    writer.write("w", 7)
    writer.exit()
    fake_node.ctl("drain", "1")
    if not nvml:
        (fake_node.gpus.directory / "no-nvml").touch()
    late = restart_before_the_driver(fake_node, f"metrics.address = '{address}'")
    eventually(lambda: late.stat().st_size > 1)
    assert not is_ready(address)
    assert fake_node.status()["node"]["awaitsGpus"]
    for command in ("status", "up"):
        assert "NOT READY: waiting for the GPUs" in fake_node.ctl(command)
    driver = checks(fake_node)["driver"]
    assert driver["verdict"] == "VERDICT_FAILED"
    assert "CUDA_ERROR_SYSTEM_NOT_READY; check that nvidia-fabricmanager" in driver["finding"]
    with pytest.raises(RefusedError, match=r"still waiting for its GPUs.*fabricmanager"):
        fake_node.ctl("sleep", "p")
    fake_node.actor("open q host").write("w", 1)

    (fake_node.gpus.directory / "no-nvml").unlink(missing_ok=True)
    late.unlink()
    eventually(lambda: is_ready(address))
    assert served(fake_node) == [0, 1]
    assert "NOT READY" not in fake_node.ctl("status")
    assert [len(events(fake_node, kind)) for kind in ("GPUS_AWAITED", "GPUS_FOUND")] == [1, 1]
    assert not fake_node.gpus.is_open(1)
    assert fake_node.opener()("read w") == "7"
    raise_gpu_error(fake_node, 48)
    eventually(lambda: fake_node.pools()["p"]["suspect"])


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_health_follows_the_driver(fake_node):
    def health():
        names = ("", "gpumemd.v1.AdminService")
        check = "grpc.health.v1.Health/Check"
        return {call(fake_node, check, service=name)["status"] for name in names}

    late = restart_before_the_driver(fake_node)
    assert health() == {"NOT_SERVING"}
    late.unlink()
    eventually(lambda: health() == {"SERVING"})


def test_client_that_connected_early_gets_a_gpu_as_soon_as_cuda_starts(fake_node):
    writer = fake_node.opener(options="durable")
    writer.write("w", 7)
    late = restart_before_the_driver(fake_node)
    with pytest.raises(RefusedError, match="still waiting for its GPUs"):
        writer(f"create x {64 * MIB}")
    early = fake_node.actor("open q host", "keep")
    late.unlink()
    early("open r cuda:1")
    early.write("w", 8)
    writer.write("x", 9, 64 * MIB)
    assert (writer("read w"), early("read w")) == ("7", "8")


def test_driver_that_is_loaded_after_the_daemon_is_found_by_the_first_client(fake_node, address):
    fake_node.kill()
    files = [fake_node.gpus.directory / f"nvidia{gpu}" for gpu in (0, 1)]
    for file in files:
        file.rename(file.with_name("absent-" + file.name))
    fake_node.start(f"metrics.address = '{address}'")
    assert is_ready(address)
    assert checks(fake_node)["driver"]["verdict"] == "VERDICT_WARNING"
    for file in files:
        file.with_name("absent-" + file.name).rename(file)
    fake_node.opener().write("w", 7)


@pytest.mark.parametrize("nvml", [True, False])
def test_daemon_that_is_given_no_gpu_is_ready(fake_node, address, nvml):
    if not nvml:
        (fake_node.gpus.directory / "no-nvml").touch()
    fake_node.environment["CUDA_VISIBLE_DEVICES"] = ""
    restart_before_the_driver(fake_node, f"metrics.address = '{address}'")
    assert is_ready(address)


def test_machine_without_a_driver_is_ready(host_node, address):
    host_node.start(f"metrics.address = '{address}'")
    assert is_ready(address)


def test_agent_whose_cuda_did_not_start_is_replaced(fake_node):
    writer = fake_node.actor("gpus")
    fake_node.ctl("drain", "0")
    late = fake_node.gpus.directory / "not-ready"
    late.touch()
    fake_node.ctl("drain", "--undo", "0")
    eventually(lambda: "GPU_NOT_READY" in fake_node.log())
    late.unlink()
    writer("open p cuda:0")
    writer.write("w", 7)


def test_daemon_that_awaits_the_gpus_does_not_take_over_from_one_that_has_them(fake_node):
    assert checks(fake_node)["allocation"]["verdict"] == "VERDICT_OK"
    (fake_node.gpus.directory / "not-ready").touch()
    done = run(fake_node, "gpumemctl", "up", "--takeover")
    assert done.returncode == 1
    assert "the running daemon stays" in done.stderr
    assert fake_node.status()["node"]["pid"] == fake_node.daemon.pid


@pytest.mark.parametrize(
    ("chosen", "wanted"), [(None, [0, 1, 3, 4, 5, 6, 7]), (f"1,2,{FAKE_UUIDS[5]}", [1, 5])]
)
def test_gpu_in_mig_mode_hides_no_other_and_is_explained(eight_gpu_node, address, chosen, wanted):
    node = eight_gpu_node
    (node.gpus.directory / "mig-2").touch()
    del node.environment["CUDA_VISIBLE_DEVICES"]
    if chosen:
        node.environment["CUDA_VISIBLE_DEVICES"] = chosen
    node.start(f"metrics.address = '{address}'")
    assert served(node) == wanted
    assert is_ready(address)
    cause = f"GPU 2 ({FAKE_UUIDS[2]}) is in MIG mode"
    assert f"not served: {cause}" in node.ctl("status")
    found = checks(node)["gpus"]
    assert cause in found["finding"]
    assert "nvidia-smi -i 2 -mig 0" in found["remedy"]
    node.actor("open p cuda:0", CUDA_VISIBLE_DEVICES="5").write("w", 7)
    with pytest.raises(RefusedError, match=r"is in MIG mode.*nvidia-smi -i 2 -mig 0"):
        node.actor("open q cuda:0")


def test_node_whose_gpus_are_all_in_mig_mode_is_ready_and_says_why(fake_node, address):
    for gpu in (0, 1):
        (fake_node.gpus.directory / f"mig-{gpu}").touch()
    fake_node.start(f"metrics.address = '{address}'")
    assert is_ready(address)
    status = fake_node.status()
    assert [device["name"] for device in status["devices"]] == ["devices/host"]
    assert len(status["node"]["unservedGpus"]) == 2


def test_gpu_that_cuda_leaves_out_is_named(fake_node):
    (fake_node.gpus.directory / "faulty-0").touch()
    del fake_node.environment["CUDA_VISIBLE_DEVICES"]
    fake_node.start()
    assert served(fake_node) == [1]
    assert checks(fake_node)["gpus"]["finding"].startswith(f"{FAKE_UUIDS[0]} is listed by NVML")
