"""The daemon's Dockerfile, as far as it can be followed without a container engine."""

import os

import pytest
from helm_chart import ROOT, need, run
from pods import need_namespaces

SMOKE_TEST = """
gpumemctl up
gpumemctl create pool
gpumemctl status
gpumemd-snapshot --help
gpumemd-bench --help
gpumemctl down --force
/sbin/ldconfig -p | grep libnccl.so.2
ldd /usr/local/lib/libnccl.so.2
command -v chown install
"""


@pytest.mark.slow
def test_last_stage_serves_in_a_bare_debian(tmp_path):
    need("debootstrap")
    need_namespaces()
    root = tmp_path / "root"
    run(ROOT / "deploy/docker/stage.sh", tmp_path / "stage", env=os.environ | {"CUDAARCHS": "90"})
    run("debootstrap", "--variant=minbase", "bookworm", root)
    inside = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", f"--root={root}"]
    environment = {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin", "DEBIAN_FRONTEND": "noninteractive"}

    text = (ROOT / "deploy/docker/Dockerfile").read_text().replace("\\\n", "")
    for line in text.split("\nFROM ")[-1].splitlines():
        verb, _, rest = line.partition(" ")
        if verb == "COPY":
            source, target = (path.lstrip("/") for path in rest.split()[1:])
            (root / target).parent.mkdir(parents=True, exist_ok=True)
            run("cp", "-aT", tmp_path / source, root / target)
        elif verb == "RUN":
            run(*inside, "sh", "-c", rest, env=environment)
        elif verb == "USER":
            user, group = rest.split(":")
            inside += [f"--setuid={user}", f"--setgid={group}"]
        elif verb == "ENV":
            environment.update([rest.split("=")])
    said = run(*inside, "sh", "-ec", SMOKE_TEST, env=environment).stdout
    assert "uid-19464" in said
    assert "not found" not in said.split("libnccl.so.2", 1)[1]
