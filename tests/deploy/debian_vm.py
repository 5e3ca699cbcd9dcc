"""Debian 12 under qemu's software emulation, with no network, driven by qemu's guest agent."""

import base64
import contextlib
import hashlib
import json
import os
import pathlib
import shutil
import socket
import subprocess
import time

TOOLS = ("debootstrap", "mke2fs", "qemu-system-x86_64")
PACKAGES = (
    "systemd, systemd-sysv, dbus, udev, procps, linux-image-cloud-amd64, qemu-guest-agent,"
    " munge, slurmctld, slurmd, slurm-client"
)
# Emulation is slow, and slower on a busy machine.
PATIENCE = 900


def _cache():
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME", pathlib.Path.home() / ".cache"))
    return pathlib.Path(os.environ.get("GPUMEMD_CACHE", default / "gpumemd")) / "vm"


def _make_disk(directory, disk, size):
    subprocess.run(["mke2fs", "-q", "-F", "-t", "ext4", "-d", directory, disk, size], check=True)


def prepare_root(depends):
    """The root's directory and its disk, which satisfy `depends`. Both are kept for next time."""
    root = _cache() / "root"
    wanted = f"{PACKAGES}, {depends}"
    disk = _cache() / f"{hashlib.sha256(wanted.encode()).hexdigest()[:16]}.ext4"
    if disk.exists():
        return root, disk
    if not root.exists():
        draft = _cache() / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", draft], check=True)
        draft.rename(root)
    (root / "etc/hostname").write_text("node\n")
    # No service may start here, outside the virtual machine.
    policy = root / "usr/sbin/policy-rc.d"
    policy.write_text("#!/bin/sh\nexit 101\n")
    policy.chmod(0o755)
    apt = ["chroot", root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qy"]
    apt += ["-o", "Dpkg::Options::=--force-unsafe-io", "--no-install-recommends"]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "satisfy", wanted], check=True)
    subprocess.run([*apt, "clean"], check=True)
    policy.unlink()
    # Reading them would take apt a long time under emulation.
    shutil.rmtree(root / "var/lib/apt/lists")
    (root / "etc/hosts").write_text("127.0.0.1 localhost node\n")
    for old in _cache().glob("*.ext4"):
        old.unlink()
    _make_disk(root, _cache() / "draft.disk", "3G")
    (_cache() / "draft.disk").rename(disk)
    return root, disk


class Machine:
    """Calling it runs a bash script as root, and returns what that printed."""

    def __init__(self, agent):
        self._agent = agent

    def _ask(self, command, **arguments):
        self._agent.write(json.dumps({"execute": command, "arguments": arguments}) + "\n")
        self._agent.flush()
        reply = json.loads(self._agent.readline())
        assert "return" in reply, reply
        return reply["return"]

    def run(self, script):
        """The exit status, and standard output followed by standard error."""
        options = {"path": "/bin/bash", "arg": ["-ec", script], "capture-output": True}
        pid = self._ask("guest-exec", **options)["pid"]
        deadline = time.monotonic() + PATIENCE
        while not (done := self._ask("guest-exec-status", pid=pid))["exited"]:
            assert time.monotonic() < deadline, f"it hangs: {script}"
            time.sleep(0.5)
        said = b"".join(base64.b64decode(done.get(key, "")) for key in ("out-data", "err-data"))
        return done.get("exitcode", -1), said.decode().strip()

    def __call__(self, script):
        status, said = self.run(script)
        log = "journalctl -n 40 -u gpumemd -u 'slurm*'"
        assert status == 0, f"{script}\n{said}\n{self.run(log)[1]}"
        return said

    def until(self, condition):
        self(f"for _ in {{1..300}}; do if {condition}; then exit; fi; sleep 1; done; false")


@contextlib.contextmanager
def booted(depends, payload, scratch):
    """A fresh machine, which has a copy of the directory `payload` as /opt."""
    root, disk = prepare_root(depends)
    _make_disk(payload, scratch / "payload.ext4", "1G")
    kernel, initrd = (max((root / "boot").glob(f"{name}-*")) for name in ("vmlinuz", "initrd.img"))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(scratch / "agent"))
        listener.listen()
        listener.settimeout(PATIENCE)
        command = ["qemu-system-x86_64", "-accel", "tcg", "-m", "2G"]
        command += ["-nodefaults", "-display", "none", "-serial", f"file:{scratch}/console"]
        command += ["-kernel", kernel, "-initrd", initrd]
        command += ["-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off"]
        for drive in (disk, scratch / "payload.ext4"):
            command += ["-drive", f"file={drive},format=raw,if=virtio,snapshot=on"]
        command += ["-chardev", f"socket,id=agent,path={scratch}/agent", "-device", "virtio-serial"]
        command += ["-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as qemu:
            try:
                with listener.accept()[0] as connection, connection.makefile("rw") as agent:
                    connection.settimeout(PATIENCE)
                    machine = Machine(agent)
                    machine("mount /dev/vdb /opt; systemctl is-system-running --wait || true")
                    yield machine
            finally:
                qemu.kill()
