"""A real etcd and kube-apiserver on loopback, which kubectl and helm reach by a kubeconfig."""

import contextlib
import json
import os
import secrets
import socket
import subprocess

from helm_chart import ROOT, need, run
from node_harness import eventually


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class ControlPlane(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        need("etcd", "helm", "kube-apiserver", "kubectl", "openssl")
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "KUBECONFIG": str(self.kubeconfig),
        }

    def start(self):
        store, peer, port = _free_ports(3)
        key, certificate, tokens = (self.directory / name for name in ("key", "cert", "tokens"))
        run(
            *("openssl", "req", "-x509", "-noenc", "-subj", "/CN=test", "-newkey", "rsa:2048"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
        )
        token = secrets.token_hex()
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        self.spawn(
            "etcd",
            *(f"--data-dir={self.directory}/store", "--unsafe-no-fsync"),
            f"--listen-client-urls=http://127.0.0.1:{store}",
            f"--advertise-client-urls=http://127.0.0.1:{store}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
            f"--initial-advertise-peer-urls=http://127.0.0.1:{peer}",
            f"--initial-cluster=default=http://127.0.0.1:{peer}",
        )
        server = self.spawn(
            "kube-apiserver",
            *(f"--etcd-servers=http://127.0.0.1:{store}", f"--secure-port={port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
            *(f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            "--service-account-issuer=test",
            # No controller makes the default account.
            "--disable-admission-plugins=ServiceAccount",
        )

        def ready():
            assert server.poll() is None, (self.directory / "kube-apiserver.log").read_text()
            return self.try_kubectl("get", "--raw=/readyz").returncode == 0

        eventually(ready)
        return self

    def spawn(self, program, *arguments):
        with (self.directory / f"{program}.log").open("w") as log:
            process = subprocess.Popen(
                [program, *arguments], env=self.environment, stdout=log, stderr=log
            )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def try_kubectl(self, *arguments, send=None):
        command = ["kubectl", "--kubeconfig", self.kubeconfig, *arguments]
        if send is not None:
            command += ["--filename=-"]
            send = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(send)})
        return subprocess.run(
            command, env=self.environment, input=send, capture_output=True, text=True, check=False
        )

    def kubectl(self, *arguments, send=None):
        done = self.try_kubectl(*arguments, send=send)
        assert done.returncode == 0, done.stderr
        return done

    def shell(self, script):
        """Runs a block of the manual, in the test's directory."""
        link = self.directory / "deploy"
        if not link.exists():
            link.symlink_to(ROOT / "deploy")
        bound = "".join(
            f'{tool}() {{ command {tool} --kubeconfig "$KUBECONFIG" "$@"; }}\n'
            for tool in ("helm", "kubectl")
        )
        return run("bash", "-ec", bound + script, env=self.environment, cwd=self.directory)
