"""What the tests of administration share: grpcurl, reloads and reports."""

import contextlib
import json
import pathlib
import shutil
import signal
import socket
import struct
import subprocess
import time

import pytest
from node_harness import PATIENCE, RefusedError, eventually

ADMIN = "gpumemd.v1.AdminService"

# Each is a valid name, and means something to a shell, SQL, a log, a path or printf.
HOSTILE_NAMES = [
    "'); DROP TABLE records; --",
    'a" level=error message="forged',
    "../../escaped",
    "$(touch x) `y` %s%n {}",
    'back\\slash",le="1"} 9',
    "模型/é 🙂",
    "tenants/uid-1/pools/other",
]


def refused(words):
    """Expects a refusal that holds these very words."""
    return pytest.raises(RefusedError, check=lambda error: words in str(error))


def report(node, *arguments):
    return json.loads(node.ctl("--json", *arguments))


def events(node, kind):
    every = map(json.loads, node.ctl("events", "--json").splitlines())
    return [event for event in every if event["kind"] == kind]


def job_pool(job, rank=0, part="", ranks=2, device="host"):
    """An actor's command to open one pool of a job."""
    name = job + (f".rank{rank}" if rank else "") + (f".{part}" if part else "")
    return f"open {name} {device} durable job={job} rank={rank} ranks={ranks} part={part}"


def report_safe_step(actor, step, unix_nanos=None):
    """Writes the JobStatus of the copies pool that the actor has open."""
    actor("create run/status 24")
    actor(f"store run/status {step + 1} {unix_nanos or time.time_ns()} 1")


def checks(node):
    """The doctor's last finding of each name. It may exit with a failure."""
    done = run(node, "gpumemctl", "doctor", "--json")
    found = json.loads(done.stdout)["checks"]
    failed = any(check["verdict"] == "VERDICT_FAILED" for check in found)
    assert done.returncode == (1 if failed else 0)
    for check in found:
        assert check["finding"]
        assert bool(check["remedy"]) == (check["verdict"] != "VERDICT_OK"), check
    return {check["name"]: check for check in found}


def run(node, program, *arguments, prefix=(), **options):
    return subprocess.run(
        [*prefix, node.bin_dir / program, *arguments],
        env=node.environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
        **options,
    )


def reload(node, config):
    """Rewrites the daemon's file, and returns the event that SIGHUP then causes."""

    def verdicts():
        every = events(node, "CONFIG_RELOADED") + events(node, "CONFIG_REFUSED")
        return {int(event["sequence"]): event for event in every}

    before = verdicts().keys()
    (node.root / "config.toml").write_text(config)
    node.daemon.send_signal(signal.SIGHUP)
    (sequence,) = eventually(lambda: verdicts().keys() - before)
    return verdicts()[sequence]


@contextlib.contextmanager
def reserved_address():
    """A port on loopback that only a listener which asks for it by number can get."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def raise_gpu_error(node, xid=None, gpu=0):
    """Has the fake NVML report that Xid, or else an uncorrectable ECC error."""
    # The doctor answers only once the daemon has subscribed.
    eventually(lambda: checks(node)["faults"]["verdict"] == "VERDICT_OK")
    with (node.gpus.directory / f"errors-{gpu}").open("ab") as file:
        file.write(struct.pack("QQ", 2, 0) if xid is None else struct.pack("QQ", 8, xid))


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def manual(page):
    path = pathlib.Path(__file__).parents[2] / "docs" / page
    return path.read_text() if path.parent.exists() else pytest.skip("needs the source tree")
