"""Runs a pod's commands as local processes, in place of a kubelet and a container engine.

A container gets namespaces for processes, mounts and the network, a root of its own, and the
user, capabilities, environment and volumes that its pod asks for. Its image is this machine's
/usr, Python and the build. Seccomp and cgroups are not applied.
"""

import concurrent.futures
import ctypes
import http.client
import itertools
import os
import pathlib
import shlex
import signal
import subprocess
import sys

import pytest
from helm_chart import EXAMPLE, ROOT, need
from node_harness import PATIENCE, FakeGpus, eventually

_NAMESPACES = ["unshare", "--pid", "--mount", "--net", "--ipc", "--fork", "--kill-child"]


def need_namespaces():
    need("unshare", "nsenter", "setpriv", "pivot_root", "ip")
    if subprocess.run([*_NAMESPACES, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("needs root, with the right to make namespaces")


class Container:
    def __init__(self, machine, pod, spec, volumes):
        self.machine, self.spec = machine, spec
        self.directory = machine.new_directory(spec["name"])
        self.process = None
        self._security = pod["spec"]["securityContext"] | spec["securityContext"]
        self._mounts = {
            mount["mountPath"]: (volumes[mount["name"]], mount.get("readOnly", False))
            for mount in spec["volumeMounts"]
        }
        self._environment = {entry["name"]: entry["value"] for entry in spec.get("env", [])}
        claims_gpu = "nvidia.com/gpu" in spec["resources"].get("limits", {})
        if machine.gpus and (claims_gpu or "NVIDIA_VISIBLE_DEVICES" in self._environment):
            self._mounts["/devices"] = (machine.gpus.directory, False)
            self._environment |= machine.gpus.environment | {"GPUMEMD_DEVICE_DIR": "/devices"}
        machine.containers.append(self)

    def _confined(self, command):
        security = self._security
        assert security["capabilities"]["drop"] == ["ALL"]
        added = [f"+{name.lower()}" for name in security["capabilities"].get("add", [])]
        environment = self.machine.environment | self._environment
        return [
            *("setpriv", "--no-new-privs", "--clear-groups", "--inh-caps=-all"),
            *(f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"),
            "--bounding-set=" + ",".join(["-all", *added]),
            *("env", "-i", *(f"{name}={value}" for name, value in environment.items())),
            *command,
        ]

    def command_line(self):
        root = self.directory / "root"
        root.mkdir(exist_ok=True)
        mounts = {path: (path, True) for path in self.machine.image} | self._mounts
        steps = [
            ["ip", "link", "set", "lo", "up"],
            ["mount", "-t", "tmpfs", "-o", "mode=755", "image", root],
            ["cd", root],
            ["mkdir", "-p", "host", "proc", "tmp", "dev/shm", *(f".{path}" for path in mounts)],
            ["chmod", "1777", "tmp", "dev/shm"],
            ["cp", "-a", "--parents", "/etc/ld.so.cache", "/dev/null", "/dev/urandom", "."],
            ["cp", "-P", *filter(os.path.islink, ["/bin", "/lib", "/lib64", "/sbin"]), "."],
            ["mount", "-t", "proc", "proc", "proc"],
            *(
                ["mount", "--bind", "-o", "ro" if read_only else "rw", source, f".{path}"]
                for path, (source, read_only) in mounts.items()
            ),
        ]
        if self._security.get("readOnlyRootFilesystem"):
            steps.append(["mount", "-o", "remount,bind,ro", root])
        command = self.spec["command"] + self.spec.get("args", [])
        steps += [["pivot_root", ".", "host"], ["umount", "--lazy", "/host"]]
        steps.append(["exec", *self._confined(command)])
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        return [*_NAMESPACES, "sh", "-ec", "umask 022\n" + script]

    def start(self):
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                self.command_line(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    def log(self):
        return (self.directory / "log").read_text()

    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self):
        """That of its first process, or 0 if it has none."""
        if not self.running():
            return 0
        outer = self.process.pid
        return int(pathlib.Path(f"/proc/{outer}/task/{outer}/children").read_text() or 0)

    def signal(self, number):
        os.kill(eventually(lambda: self.pid), number)

    def crash(self):
        """With its first process, the kernel ends all the others."""
        if self.running():
            self.signal(signal.SIGKILL)
            self.process.wait(PATIENCE)

    def terminate(self):
        self.signal(signal.SIGTERM)
        assert self.process.wait(PATIENCE) == 0, self.log()

    def exec(self, *command):
        enter = ["nsenter", f"--target={self.pid}", "--pid", "--mount", "--net", "--root"]
        return subprocess.run(
            [*enter, *self._confined(command)], capture_output=True, text=True, check=False
        )

    def get(self, path, port):
        """The body of a page on its own network, or None."""
        number = {entry["name"]: entry["containerPort"] for entry in self.spec["ports"]}[port]

        def fetch():
            with open(f"/proc/{self.pid}/ns/net") as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
            assert os.readlink("/proc/thread-self/ns/net") != os.readlink("/proc/self/ns/net")
            connection = http.client.HTTPConnection("127.0.0.1", number, timeout=PATIENCE)
            try:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read().decode() if response.status == 200 else None
            finally:
                connection.close()

        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(fetch).result()
            except (OSError, http.client.HTTPException):
                return None

    def passes(self, probe):
        handler = self.spec[probe]
        if "httpGet" in handler:
            return self.get(handler["httpGet"]["path"], handler["httpGet"]["port"]) is not None
        return self._entered() and self.exec(*handler["exec"]["command"]).returncode == 0

    def _entered(self):
        try:
            return not os.path.samefile(f"/proc/{self.pid}/root", "/")
        except OSError:
            return False

    def await_ready(self):
        eventually(lambda: not self.running() or self.passes("startupProbe"))
        assert self.passes("readinessProbe"), self.log()
        return self


class Machine:
    """A node whose file system lies under `root`. With `gpus`, it has the fake driver's."""

    def __init__(self, root, bin_dir, gpus):
        self.root = root
        self.gpus = FakeGpus(root / "dev", bin_dir) if gpus else None
        self.containers = []
        # The host's path that each claim stands for.
        self.claims = {}
        self._numbers = itertools.count()
        parts = ["/usr", "/etc/alternatives", ROOT, bin_dir.parent, sys.prefix, sys.base_prefix]
        self.image = sorted(set(map(str, parts)))
        self.environment = {
            "PATH": f"{bin_dir}:{sys.prefix}/bin:/usr/bin:/usr/sbin",
            "PYTHONPATH": ROOT / "client/python",
            "GPUMEMD_LIBRARY": os.environ["GPUMEMD_LIBRARY"],
            "OMP_NUM_THREADS": 1,
        }

    def new_directory(self, name):
        directory = self.root / f"{next(self._numbers)}-{name}"
        directory.mkdir()
        return directory

    def host_path(self, path):
        return self.root / f"host{path}"

    def bind(self, objects):
        """Makes the claims among `objects` usable."""
        for item in objects.values():
            if item["kind"] == "PersistentVolumeClaim":
                volume = objects["PersistentVolume/" + item["spec"]["volumeName"]]
                path = volume["spec"]["hostPath"]["path"]
                self.claims[item["metadata"]["name"]] = self.host_path(path)

    def _volume(self, pod, volume):
        if "hostPath" in volume:
            assert volume["hostPath"]["type"] == "DirectoryOrCreate"
            path = self.host_path(volume["hostPath"]["path"])
            path.mkdir(mode=0o755, parents=True, exist_ok=True)
            return path
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        if claim in self.claims:
            return self.claims[claim]
        path = self.new_directory(volume["name"])
        path.chmod(0o777)
        for item in volume.get("downwardAPI", {}).get("items", []):
            annotation = item["fieldRef"]["fieldPath"].split("'")[1]
            (path / item["path"]).write_text(pod["metadata"]["annotations"][annotation])
        if claim:
            self.claims[claim] = path
        return path

    def prepare(self, pod):
        """Runs the init containers, and returns the pod's one container, not yet started."""
        volumes = {volume["name"]: self._volume(pod, volume) for volume in pod["spec"]["volumes"]}
        for spec in pod["spec"].get("initContainers", []):
            step = Container(self, pod, spec, volumes).start()
            assert step.process.wait(PATIENCE) == 0, step.log()
        (spec,) = pod["spec"]["containers"]
        return Container(self, pod, spec, volumes)

    def prepare_example(self, pod):
        container = self.prepare(pod)
        container._mounts["/opt/example"] = (EXAMPLE, True)
        return container

    def close(self):
        for container in self.containers:
            container.crash()
