"""AdminService through the real grpcurl, which knows it only by reflection."""

import json
import re
import subprocess

import pytest
from admin_harness import ADMIN, checks, manual, reload, reserved_address, run, tool
from node_harness import FAKE_UUIDS, MIB, PATIENCE

TENANTS = "[tenants.a]\n[tenants.b]\n[tenants.c]\n"


def grpcurl(*arguments):
    command = [tool("grpcurl"), "-format-error", "-max-time", str(PATIENCE), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def over_socket(node, *arguments, options=()):
    return grpcurl("-plaintext", *options, f"unix://{node.directory}/admin.sock", *arguments)


def attempt(node, method, request):
    method = method if "/" in method else f"{ADMIN}/{method}"
    return over_socket(node, method, options=["-d", json.dumps(request)])


def with_proto_names(fields):
    """Whether grpcurl prints a_b or aB depends on the server's version of protobuf."""
    return {re.sub("([A-Z])", r"_\1", name).lower(): value for name, value in fields.items()}


def call(node, method, /, **request):
    done = attempt(node, method, request)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout, object_hook=with_proto_names)


def failure(node, method, /, **request):
    """The code, the reason and the whole of an error, which must have one ErrorInfo."""
    done = attempt(node, method, request)
    assert done.returncode != 0
    status = json.loads(done.stderr)
    (info,) = status["details"]
    assert info["@type"] == "type.googleapis.com/google.rpc.ErrorInfo"
    assert info["domain"] == "gpumemd"
    assert re.fullmatch("[A-Z_]+", info["reason"])
    return status["code"], info["reason"], info | {"message": status["message"]}


def create(node, name, tenant="a", request_id="", **pool):
    pool = {"device": "host"} | pool
    parent = f"tenants/{tenant}"
    return call(node, "CreatePool", parent=parent, pool_id=name, pool=pool, request_id=request_id)


def pages(node, method, field, **request):
    names, token = [], ""
    while True:
        page = call(node, method, page_token=token, **request)
        names.append([item["name"].rpartition("/")[2] for item in page[field]])
        if not (token := page.get("next_page_token")):
            return names


@pytest.fixture
def admin(host_node):
    host_node.start(TENANTS)
    return host_node


def test_reflection_and_health(host_node):
    assert {ADMIN, "grpc.health.v1.Health"} <= set(over_socket(host_node, "list").stdout.split())
    assert "rpc ListPools" in over_socket(host_node, "describe", ADMIN).stdout
    for service in ("", ADMIN):
        health = call(host_node, "grpc.health.v1.Health/Check", service=service)
        assert health == {"status": "SERVING"}


def test_every_method(fake_node):
    called = set()

    def use(method, /, **request):
        called.add(f"{ADMIN}.{method}")
        return call(fake_node, method, **request)

    methods = set(over_socket(fake_node, "list", ADMIN).stdout.split())
    writer = fake_node.opener("p", "durable")
    writer.write("w", 7, 4 * MIB)
    writer.exit()
    gpu = f"devices/{FAKE_UUIDS[0]}"
    assert use("GetNode")["pid"] == fake_node.daemon.pid
    assert use("ListDevices")["devices"][0]["used_bytes"] == str(4 * MIB)
    assert "nccl" in {check["name"] for check in use("Diagnose")["checks"]}
    (tenant,) = (tenant["name"] for tenant in use("ListTenants")["tenants"])
    changed = use("SetQuota", name=tenant, device=FAKE_UUIDS[0], quota_bytes=8 * MIB)
    assert changed["usage"][0]["quota_bytes"] == str(8 * MIB)
    assert use("GetTenant", name=tenant)["usage"] == changed["usage"]

    (name,) = (pool["name"] for pool in use("ListPools", parent=tenant)["pools"])
    assert use("GetPool", name=name)["tensor_count"] == 1
    assert use("ListTensors", parent=name)["tensors"][0]["shape"] == [str(4 * MIB)]
    assert use("UpdatePool", pool={"name": name, "ttl": "3600s"})["ttl"] == "3600s"
    assert use("SleepPool", name=name)["pool"]["state"] == "POOL_STATE_ASLEEP"
    assert use("WakePool", name=name)["transfer"]["size_bytes"] == str(4 * MIB)
    assert use("DrainDevice", name=gpu, timeout="30s")["draining"]
    assert failure(fake_node, "WakePool", name=name)[:2] == (9, "DEVICE_DRAINED")
    assert "draining" not in use("UndrainDevice", name=gpu)
    assert use("DeletePool", name=name) == {}
    assert use("CreatePool", parent=tenant, pool_id="q", pool={"device": "host"})["durable"]

    called.add(f"{ADMIN}.WatchEvents")
    stream = attempt(fake_node, "WatchEvents", {"history": True, "stop_at_end": True}).stdout
    events = json.loads("[" + stream.replace("}\n{", "},{") + "]")
    assert [int(event["sequence"]) for event in events] == list(range(1, len(events) + 1))
    assert [event["kind"] for event in events[-2:]] == ["POOL_FREED", "POOL_CREATED"]

    called.add(f"{ADMIN}.SnapshotPool")
    request = {"name": f"{tenant}/pools/q", "path": str(fake_node.root / "q")}
    assert '"done": true' in attempt(fake_node, "SnapshotPool", request).stdout

    assert not use("DropOrphans").get("segment_count")
    assert failure(fake_node, "Shutdown")[:2] == (9, "POOLS_EXIST")
    assert use("Shutdown", force=True) == {}
    assert fake_node.daemon.wait(PATIENCE) == 0
    assert called == methods


def test_each_list_is_paged(fake_node):
    fake_node.start(TENANTS)
    assert pages(fake_node, "ListDevices", "devices", page_size=2) == [FAKE_UUIDS[:2], ["host"]]
    assert pages(fake_node, "ListTenants", "tenants", page_size=1) == [["a"], ["b"], ["c"]]
    writer = fake_node.opener()
    for number in range(101):
        writer(f"create t{number} 1")
    parent = fake_node.pools()["p"]["name"]
    by_default = pages(fake_node, "ListTensors", "tensors", parent=parent)
    assert by_default == [[f"t{number}" for number in range(100)], ["t100"]]
    clamped = pages(fake_node, "ListTensors", "tensors", parent=parent, page_size=2**31 - 1)
    assert [len(page) for page in clamped] == [101]


def test_paging_skips_no_pool_when_others_come_and_go(admin):
    for name, tenant in zip("pqrs", "aaba", strict=True):
        create(admin, name, tenant)
    assert pages(admin, "ListPools", "pools", parent="tenants/a", page_size=2) == [
        ["p", "q"],
        ["s"],
    ]
    token = call(admin, "ListPools", parent="tenants/-", page_size=2)["next_page_token"]
    admin.ctl("delete", "p", "q")
    create(admin, "t")
    rest = call(admin, "ListPools", parent="tenants/-", page_token=token)["pools"]
    assert [pool["name"][-1] for pool in rest] == ["r", "s", "t"]


def test_repeated_request_id_returns_the_first_success(admin):
    first = create(admin, "p", request_id="one")
    assert create(admin, "p", request_id="one") == first
    assert call(admin, "DeletePool", name=first["name"], request_id="two") == {}
    create(admin, "p")
    assert call(admin, "DeletePool", name=first["name"], request_id="two") == {}
    assert "p" in admin.pools()
    code, _, error = failure(admin, "DeletePool", name=first["name"], request_id="one")
    assert (code, "choose a new one" in error["message"]) == (3, True)
    # A failure is not remembered.
    assert failure(admin, "WakePool", name="tenants/a/pools/q", request_id="three")[0] == 5
    create(admin, "q")
    assert call(admin, "WakePool", name="tenants/a/pools/q", request_id="three")["pool"]


def test_update_mask_chooses_the_fields(admin):
    name = create(admin, "p", labels={"k": "old"}, shared_with=["b"], ttl="600s")["name"]

    def update(paths, **fields):
        request = {"pool": {"name": name} | fields, "update_mask": {"paths": paths}}
        pool = call(admin, "UpdatePool", **request)
        return pool.get("labels"), pool.get("shared_with"), pool.get("ttl")

    assert update(["labels"], labels={"k": "new"}, ttl="1s") == ({"k": "new"}, ["b"], "600s")
    assert update([], shared_with=["*"]) == ({"k": "new"}, ["*"], "600s")
    assert update(["ttl"]) == ({"k": "new"}, ["*"], None)
    request = {"pool": {"name": name}, "update_mask": {"paths": ["labels", "device"]}}
    assert "'device' cannot be updated" in failure(admin, "UpdatePool", **request)[2]["message"]
    assert admin.pools()["p"]["labels"] == {"k": "new"}
    assert update(["*"]) == (None, None, None)


def test_errors_have_a_code_a_reason_and_their_variables(admin):
    name = create(admin, "p")["name"]
    assert failure(admin, "GetPool", name=f"{name}2")[2]["metadata"] == {"pool": f"{name}2"}
    new = {"parent": "tenants/a", "pool_id": "q", "pool": {"device": "host"}}
    invalid = (3, "INVALID_ARGUMENT")
    for method, request, expected in [
        ("GetPool", {"name": "tenants/" + "é" * 20_000}, (5, "POOL_NOT_FOUND")),
        ("GetPool", {"name": "p"}, invalid),
        ("GetTenant", {"name": "tenants/z"}, (5, "TENANT_NOT_FOUND")),
        ("CreatePool", new | {"pool_id": "p"}, (6, "POOL_EXISTS")),
        ("CreatePool", new | {"pool_id": "line\nbreak"}, invalid),
        ("CreatePool", new | {"pool": {"device": "GPU-none"}}, (5, "DEVICE_NOT_FOUND")),
        ("CreatePool", new | {"request_id": "r" * 65}, invalid),
        ("ListPools", {"page_size": -1}, invalid),
        ("ListPools", {"page_token": "junk"}, invalid),
        ("SleepPool", {"name": name, "timeout": "-1s"}, invalid),
        ("DrainDevice", {"name": "devices/host"}, invalid),
    ]:
        assert failure(admin, method, **request)[:2] == expected, method
    assert admin.pools().keys() == {"p"}


def make_certificate(directory, name, issuer=None):
    """Writes NAME.pem and NAME.key. Without an issuer, it is an authority."""
    command = [tool("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
    if issuer:
        command += ["-CA", f"{issuer}.pem", "-CAkey", f"{issuer}.key"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1"]
        command += ["-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


@pytest.fixture
def tls(host_node):
    """An address, and a configuration that serves there."""
    for name, issuer in [("ca", None), ("node", "ca"), ("operator", "ca"), ("stranger", None)]:
        make_certificate(host_node.root, name, issuer)
    with reserved_address() as address:
        files = "certificate = 'node.pem'\nprivate_key = 'node.key'\nclient_ca = 'ca.pem'"
        yield address, f"[admin.tcp]\naddress = '{address}'\n{files}"


def test_tcp_admits_only_a_certificate_of_the_authority(host_node, tls):
    address, config = tls
    root = host_node.root
    host_node.start(config)
    # The port passes to a daemon that takes over.
    host_node.start()

    def get_node(patience, *options):
        return grpcurl("-connect-timeout", str(patience), *options, address, f"{ADMIN}/GetNode")

    trusting = ["-cacert", root / "ca.pem"]

    def as_holder_of(name):
        return [*trusting, "-cert", root / f"{name}.pem", "-key", root / f"{name}.key"]

    # grpcurl tries again until its time is up.
    for options in (["-plaintext"], trusting, as_holder_of("stranger")):
        done = get_node(1, *options)
        assert done.returncode != 0
        assert not done.stdout
    admitted = get_node(PATIENCE, *as_holder_of("operator"))
    assert json.loads(admitted.stdout)["pid"] == host_node.daemon.pid
    pool = create(host_node, "p", tenant="uid-4242")["name"]
    request = json.dumps({"name": pool, "path": str(root / "p")})
    refused = grpcurl(*as_holder_of("operator"), "-d", request, address, f"{ADMIN}/SnapshotPool")
    assert "no user of this node" in refused.stderr and not (root / "p").exists()
    (root / "node.key").chmod(0o644)
    assert "any user can read" in checks(host_node)["permissions"]["finding"]


def test_reload_takes_new_tls_files_and_keeps_the_old_over_bad_ones(host_node, tls):
    address, config = tls
    root = host_node.root
    host_node.start(config)

    def admits(name, patience=PATIENCE):
        files = ["-cacert", root / "ca.pem", "-cert", root / f"{name}.pem"]
        files += ["-key", root / f"{name}.key", "-connect-timeout", str(patience)]
        return grpcurl(*files, address, f"{ADMIN}/GetNode").returncode == 0

    for name, issuer in [("ca", None), ("node", "ca"), ("successor", "ca")]:
        make_certificate(root, name, issuer)
    assert reload(host_node, config)["kind"] == "CONFIG_RELOADED"
    assert admits("successor")
    assert not admits("operator", patience=1)
    (root / "node.key").write_text("junk")
    assert "node.key" in reload(host_node, config)["message"]
    assert admits("successor")


@pytest.mark.parametrize("file", ["ca.pem", "node.pem", "node.key"])
@pytest.mark.parametrize("contents", [None, "junk"])
def test_bad_tls_file_stops_check_and_takeover(host_node, tls, file, contents):
    (host_node.root / "tls.toml").write_text(tls[1])
    (host_node.root / file).unlink()
    if contents is not None:
        (host_node.root / file).write_text(contents)
    for flag in ("--check-config", "--takeover"):
        done = run(host_node, "gpumemd", flag, "--config", host_node.root / "tls.toml")
        assert done.returncode == 1
        assert file in done.stderr
    assert host_node.status()["node"]["pid"] == host_node.daemon.pid


def test_manuals_recipes_run(host_node):
    tool("grpcurl")
    (recipes,) = re.findall(r"```sh\n(socket=.*?)```", manual("operations.md"), re.DOTALL)
    done = subprocess.run(
        ["sh", "-ec", recipes], env=host_node.environment, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert b"POOL_FREED" in done.stdout
