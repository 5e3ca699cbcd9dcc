"""SnapshotPool writes with its caller's rights, or not at all."""

import copy
import json
import os
import shutil
import subprocess

import pytest
from admin_harness import ADMIN, tool
from node_harness import MIB

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")

OPERATOR = ["setpriv", "--reuid=4242", "--regid=4242", "--groups=4343"]
CONFIG = "admin.group = 4343\n[tenants.lab]\nusers = [4242]\n[tenants.ops]\nusers = [0]"


@pytest.fixture
def node(host_node):
    """With a pool for each of two users, and grpcurl where both can run it."""
    host_node.start(CONFIG)
    shutil.copy(tool("grpcurl"), host_node.root)
    shutil.copy(host_node.bin_dir / "node_actor", host_node.root)
    reachable = copy.copy(host_node)
    reachable.bin_dir = host_node.root
    reachable.actor("open p host", prefix=OPERATOR).write("w", 7, MIB)
    host_node.opener().write("w", 8, MIB)
    return host_node


def snapshot(node, prefix, tenant, path):
    request = json.dumps({"name": f"tenants/{tenant}/pools/p", "path": str(path)})
    call = ["-plaintext", "-d", request, f"unix://{node.directory}/admin.sock"]
    command = [*prefix, node.root / "grpcurl", *call, f"{ADMIN}/SnapshotPool"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def folder(node, name, user, group, mode):
    path = node.root / name
    path.mkdir()
    os.chown(path, user, group)
    path.chmod(mode)
    return path


def test_the_file_is_the_callers_and_only_where_the_caller_may_write(node):
    shared = folder(node, "shared", 0, 4343, 0o770)
    assert '"done": true' in snapshot(node, OPERATOR, "lab", shared / "p").stdout
    written = (shared / "p").stat()
    assert (written.st_uid, written.st_gid, written.st_mode & 0o777) == (4242, 4242, 0o600)
    assert b"\7" * MIB in (shared / "p").read_bytes()

    daemons = folder(node, "daemons", 0, 0, 0o775)
    (daemons / "p").write_text("kept")
    (shared / "link").symlink_to(daemons / "p")
    for path in daemons / "p", shared / "link":
        assert "Permission denied" in snapshot(node, OPERATOR, "lab", path).stderr
    assert (os.listdir(daemons), (daemons / "p").read_text()) == (["p"], "kept")
    assert "NotFound" in snapshot(node, OPERATOR, "ops", shared / "theirs").stderr
    assert "no absolute path" in snapshot(node, OPERATOR, "lab", "p").stderr


def test_root_without_its_capabilities_gains_none(node):
    private = folder(node, "private", 4242, 4242, 0o700)
    limited = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    assert "denied" in snapshot(node, limited, "ops", private / "p").stderr
    assert os.listdir(private) == []
    assert '"done": true' in snapshot(node, [], "ops", private / "p").stdout


def test_a_caller_with_other_mounts_is_refused(node):
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    done = snapshot(node, ["unshare", "--mount"], "ops", node.root / "p")
    assert "gpumemctl snapshot" in done.stderr and not (node.root / "p").exists()
