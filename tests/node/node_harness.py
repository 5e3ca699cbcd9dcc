"""A real daemon and real clients, on host memory, a fake GPU or a real one."""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import struct
import subprocess
import time

MIB = 1 << 20
PATIENCE = 60
FAKE_UUIDS = [f"GPU-fa4e0000-0000-0000-0000-00000000000{gpu}" for gpu in range(8)]


def eventually(condition):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def kill_and_wait(pid):
    """For a process that is not our child."""
    with contextlib.suppress(ProcessLookupError):
        pidfd = os.pidfd_open(pid)
        try:
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            assert select.select([pidfd], [], [], PATIENCE)[0]
        finally:
            os.close(pidfd)


def open_files(pid):
    targets = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{name}"))
    return targets


class RefusedError(Exception):
    """Its text is the status code and the message."""


class Actor:
    """One process of actor.cc. Calling it runs a command."""

    def __init__(self, command, environment):
        self.process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.pid = self.process.pid
        self.notes = []

    def __call__(self, command):
        self.send(command)
        return self.result()

    def send(self, command):
        self.process.stdin.write(command.encode() + b"\n")

    def _line(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "it hangs"
        kind, _, text = self.process.stdout.readline().decode()[:-1].partition(" ")
        assert kind, f"the actor ended with {self.process.wait()}"
        if kind == "error":
            raise RefusedError(text)
        if kind == "note":
            self.notes.append(text)
        return kind, text

    def result(self):
        while (line := self._line())[0] != "ok":
            pass
        return line[1]

    def await_note(self, words):
        while True:
            kind, text = self._line()
            assert kind == "note", f"it finished before saying {words!r}"
            if words in text:
                return text

    def write(self, tensor, value, size=3 * MIB):
        self(f"create {tensor} {size}")
        self(f"fill {tensor} {value}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def exit(self):
        self.process.stdin.close()
        return self.process.wait(PATIENCE)


class FakeGpus:
    """The files of tests/support/fake_driver/machine.h.

    `gpu` is the one that the methods mean, unless they are given another.
    """

    def __init__(self, directory, bin_dir, count=2, gpu=0):
        self.count = count
        self.gpu = gpu
        self.directory = directory
        directory.mkdir()
        directory.chmod(0o777)
        for name in (*(f"nvidia{number}" for number in range(count)), "faults"):
            (directory / name).write_bytes(bytes(16))
            (directory / name).chmod(0o666)
        driver = bin_dir / "fake_driver"
        self.environment = {
            "GPUMEMD_DEVICE_DIR": str(directory),
            "GPUMEMD_NCCL_LIBRARY": str(driver / "libcuda.so.1"),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
            "LD_LIBRARY_PATH": f"{driver}:{os.environ.get('LD_LIBRARY_PATH', '')}",
        }

    @staticmethod
    def _held_bytes(path):
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return os.fstat(file.fileno()).st_size
        return 0

    def held_memory(self, gpu=None):
        """The size of each allocation that is alive, by its path."""
        paths = self.directory.glob(f"nvidia-memory-{self.gpu if gpu is None else gpu}*")
        return {path: size for path in paths if (size := self._held_bytes(path))}

    def used_bytes(self, gpu=None):
        """Without the 2 MiB that the daemon's agent keeps for itself."""
        held = self.held_memory(gpu)
        anchors = [size for path, size in held.items() if "anchor" in path.name]
        return sum(held.values()) - (2 * MIB if 2 * MIB in anchors else 0)

    @contextlib.contextmanager
    def foreign_memory(self, size):
        """Holds memory on the GPU that the daemon does not know of."""
        with (self.directory / f"nvidia-memory-{self.gpu}-foreign").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            file.truncate(size)
            yield

    def is_open(self, gpu=None):
        return self._held_bytes(self.directory / f"nvidia{self.gpu if gpu is None else gpu}") > 0

    def fail_call(self, number):
        """Makes that call from now fail, in whichever process; 0 makes none."""
        with (self.directory / "faults").open("r+b") as file:
            file.write(struct.pack("qq", 0, number))

    def fault_fired(self):
        calls, number = struct.unpack("qq", (self.directory / "faults").read_bytes())
        return calls >= number


class Node:
    """A daemon in `root`, and the clients that a test starts.

    `kind` is "host", "gpu", "fake" for two fake GPUs, or "eight", whose pools lie on the sixth.
    """

    def __init__(self, bin_dir, root, kind):
        self.bin_dir = bin_dir
        self.root = root
        self.kind = kind
        self.device = {"host": "host", "eight": "cuda:5"}.get(kind, "cuda:0")
        self.directory = root / "run"
        self.environment = os.environ | {"GPUMEMD_DIR": str(self.directory)}
        fakes = {"fake": (2, 0), "eight": (8, 5)}
        self.gpus = FakeGpus(root / "dev", bin_dir, *fakes[kind]) if kind in fakes else None
        if self.gpus:
            self.environment |= self.gpus.environment
        elif kind == "host":
            self.environment["CUDA_VISIBLE_DEVICES"] = ""
        self.daemon = None
        self._flags = []
        self._actors = []
        self.strays = []

    def start(self, config=None, prefix=()):
        """Starts a daemon, which takes over if one runs."""
        if config is not None:
            (self.root / "config.toml").write_text(config)
            self._flags = ["--config", self.root / "config.toml"]
        old = self.daemon
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, (self.root / "log").open("a") as log:
            with theirs:
                self.daemon = subprocess.Popen(
                    [*prefix, self.bin_dir / "gpumemd", *self._flags]
                    + ["--ready-fd", str(theirs.fileno())]
                    + (["--takeover"] if old else []),
                    env=self.environment,
                    pass_fds=[theirs.fileno()],
                    stderr=log,
                )
            ours.settimeout(PATIENCE)
            assert ours.recv(16), self.log()
        assert old is None or old.wait(PATIENCE) == 0, self.log()

    def kill(self):
        self.daemon.kill()
        self.daemon.wait()
        self.daemon = None

    def stop(self):
        self.ctl("down", "--force")
        assert self.daemon is None or self.daemon.wait(PATIENCE) == 0, self.log()
        self.daemon = None

    def close(self):
        for actor in self._actors:
            actor.kill()
            actor.process.stdin.close()
            actor.process.stdout.close()
        for pid in self.strays:
            kill_and_wait(pid)
        self.stop()
        if self.gpus:
            assert not any(self.gpus.held_memory(gpu) for gpu in range(self.gpus.count))

    def log(self):
        return (self.root / "log").read_text()

    def actor(self, *commands, prefix=(), **environment):
        actor = Actor([*prefix, self.bin_dir / "node_actor"], self.environment | environment)
        self._actors.append(actor)
        for command in commands:
            actor(command)
        return actor

    def opener(self, pool="p", options="", **environment):
        return self.actor(f"open {pool} {self.device} {options}", **environment)

    def ctl(self, *arguments):
        done = subprocess.run(
            [self.bin_dir / "gpumemctl", *arguments],
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
            check=False,
        )
        if done.returncode != 0:
            raise RefusedError(done.stderr)
        return done.stdout

    def status(self):
        return json.loads(self.ctl("status", "--json"))

    def pools(self):
        listed = json.loads(self.ctl("pools", "--json"))["pools"]
        return {pool["name"].split("/", 3)[3]: pool for pool in listed}

    def keeper_pid(self):
        return self.status()["node"].get("keeperPid", 0)

    def charged_bytes(self, host=False):
        """What the ledger counts on the host, or on the node's kind of device."""
        host = host or self.kind == "host"
        return sum(
            int(device.get("usedBytes", 0))
            for device in self.status()["devices"]
            if (device["name"] == "devices/host") == host
        )

    def assert_gpu_is_let_go(self):
        """That none of our processes holds the fake GPU, or memory on it."""
        assert (self.gpus.held_memory(), self.gpus.is_open()) == ({}, False)
        for pid in (self.daemon.pid, self.keeper_pid()):
            assert not any(f"nvidia-memory-{self.gpus.gpu}" in target for target in open_files(pid))

    def held_segments(self):
        """How many segments the daemon holds, and how many its keeper."""
        marks = ("memfd:gpumemd", "nvidia-memory", "/dev/nvidia")
        return tuple(
            sum(any(mark in target for mark in marks) for target in open_files(pid))
            for pid in (self.status()["node"]["pid"], self.keeper_pid())
        )
