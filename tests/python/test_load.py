"""gpumemd.load and `gpumemctl load`, against the safetensors library."""

import contextlib
import json
import os
import signal
import struct
import subprocess

import pytest
import torch
from node_harness import MIB, eventually
from processes import Process
from safetensors.torch import load_file, save_file
from snapshot_jobs import control, pool_names, pools

import gpumemd
from gpumemd import _abi, _native

pytestmark = pytest.mark.usefixtures("daemon")

DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "complex64"),
    *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    "float4_e2m1fn_x2",
)


def noise(*shape, dtype=torch.uint8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = torch.Size(shape).numel() * dtype.itemsize
    return (
        torch.randint(256, [size], dtype=torch.uint8, generator=generator).view(dtype).view(shape)
    )


def bits(tensors):
    return {
        name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).cpu().numpy().tobytes())
        for name, t in tensors.items()
    }


def write_raw(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.fixture
def folder(tmp_path):
    """Two shards with their index."""
    shards = {
        "model-00001-of-00002.safetensors": {"a": noise(3, 5), "b": noise(700_001, seed=1)},
        "model-00002-of-00002.safetensors": {"c": noise(1025, 513, dtype=torch.int32, seed=2)},
    }
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    index = {"weight_map": {key: name for name, keys in shards.items() for key in keys}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


def all_of(folder):
    return {k: t for path in folder.glob("*-of-*") for k, t in load_file(path).items()}


def test_every_dtype_and_shape_arrives_as_the_library_wrote_it(tmp_path, device):
    saved = {name: noise(3, 7, dtype=getattr(torch, name), seed=i) for i, name in enumerate(DTYPES)}
    saved |= {
        "bool": noise(5) > 100,
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(4, 0, dtype=torch.bfloat16),
        "größe/层.0": noise(5 * 2**20 + 3),
    }
    save_file(saved, tmp_path / "all.safetensors", {"any": "thing"})
    pool = gpumemd.load("all", tmp_path / "all.safetensors", device)
    assert pool.read_only
    assert {t.device.type for t in pool.tensors().values()} == {device}
    assert bits(pool.tensors()) == bits(saved)
    control("snapshot", "all", tmp_path / "again.safetensors")
    control("restore", "again", tmp_path / "again.safetensors", "--device", "host")
    assert bits(gpumemd.open_pool("again", "host", read_only=True).tensors()) == bits(saved)


def test_unaligned_and_packed_tensors(tmp_path, device):
    header = {
        "byte": entry("U8", [1], 0, 1),
        "double": entry("F64", [2], 1, 17),
        "six": entry("F6_E2M3", [2, 4], 17, 23),
        "odd": entry("F4", [2, 3], 23, 26),
    }
    data = b"\7" + struct.pack("<2d", 1.5, -2) + bytes(range(9))
    found = gpumemd.load("p", write_raw(tmp_path / "f", header, data), device).tensors()
    assert found["double"].tolist() == [1.5, -2]
    assert found["six"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert found["odd"].view(torch.uint8).tolist() == [6, 7, 8]


def test_the_command_makes_a_durable_published_pool_of_shards(folder, device):
    report = json.loads(control("load", "m", folder, "--device", device, "--json"))
    assert report["size_bytes"] == sum(t.nbytes for t in all_of(folder).values())
    assert (pools()["m"]["durable"], pools()["m"]["version"]) == (True, "1")
    assert bits(gpumemd.open_pool("m", device, read_only=True).tensors()) == bits(all_of(folder))
    # The same files are only mapped, whichever way they are named.
    assert "Loaded" in control("load", "m", folder / "model.safetensors.index.json")
    assert pools()["m"]["version"] == "1"


def test_a_pool_that_was_made_by_hand_keeps_its_settings(folder):
    control("create", "m", "--device", "host", "--ttl", "1h", "--share", "*")
    for _ in range(2):
        pool = gpumemd.load("m", folder)
        assert (pool.device, bits(pool.tensors())) == ("host", bits(all_of(folder)))
    assert (pools()["m"]["ttl"], pools()["m"]["sharedWith"]) == ("3600s", ["*"])


def test_a_taken_name_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"w": torch.ones(4)}, path)
    plain = gpumemd.open_pool("plain", "host").tensor("w", 4)
    assert "in use for other tensors" in control("load", "plain", path, status=1)
    loaded = gpumemd.load("m", tmp_path, "host").tensor("w")
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(gpumemd.Error, match="before they changed; delete it") as refusal:
        gpumemd.load("m", path, "host")
    assert refusal.value.code == "ALREADY_EXISTS"
    assert (plain.sum(), loaded.sum()) == (0, 4)


ONE = entry("F32", [1], 0, 4)


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"w": ONE}, 3, "it is truncated: it has"),
        ({"w": ONE}, 5, "it is too long"),
        ({"w": ONE, "v": entry("F32", [1], 2, 6)}, 6, "overlap or leave a gap, before 'v'"),
        ({"w": entry("F32", [2], 0, 4)}, 4, r"F32 \[2\] does not take the 4 bytes"),
        ({"w": entry("F4", [3], 0, 1)}, 1, r"F4 \[3\] does not take"),
        ({"w": entry("F128", [1], 0, 16)}, 16, "dtype 'F128' is unknown"),
        ({"w": entry("F32", [-1], 0, 4)}, 4, "none negative"),
        ({"w": entry("F32", [2**40, 2**40], 0, 4)}, 4, "too large"),
        ({"w": ONE, "__metadata__": {"step": 3}}, 4, "'step' is no text"),
        ({"": ONE}, 4, "a tensor's name must have"),
        ({"run/control": ONE}, 4, "pass for a job's"),
    ],
)
def test_an_inconsistent_file_is_named_and_leaves_no_pool(tmp_path, header, size, cause):
    with pytest.raises(gpumemd.Error, match=f"cannot load .*bad.*{cause}"):
        gpumemd.load("m", write_raw(tmp_path / "bad", header, bytes(size)), "host")
    assert pool_names() == []


def move_in_index(folder, **places):
    path = folder / "model.safetensors.index.json"
    listed = json.loads(path.read_text())["weight_map"] | places
    path.write_text(json.dumps({"weight_map": {k: v for k, v in listed.items() if v}}))


FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda f: os.truncate(f / SECOND, 1000), f"its shard '{SECOND}': it is truncated"),
        (lambda f: os.truncate(f / SECOND, 0), "it is truncated"),
        (lambda f: (f / SECOND).unlink(), f"its shard '{SECOND}': cannot open"),
        (lambda f: (f / FIRST).write_text("version https://git-lfs"), "git lfs pull"),
        (lambda f: torch.save({}, f / FIRST), "torch.save"),
        (lambda f: move_in_index(f, d=FIRST), "it lacks 'd', which the index puts there"),
        (lambda f: move_in_index(f, a=None), "it has 'a', which the index does not"),
        (lambda f: move_in_index(f, a="../a.safetensors"), "no file inside the folder"),
        (lambda f: os.truncate(f / INDEX, 20), "its index is truncated"),
        (lambda f: (f / INDEX).write_text("[]"), "no tensor under `weight_map`"),
        (lambda f: (f / INDEX).unlink(), "and no .safetensors.index.json"),
        (lambda f: (f / "model.safetensors").touch(), "give the path of the one to load"),
    ],
)
def test_an_inconsistent_folder_is_named_and_leaves_no_pool(folder, spoil, cause):
    spoil(folder)
    assert cause in control("load", "m", folder, "--device", "host", status=1)
    assert pool_names() == []


def test_a_snapshots_checksums_are_checked(tmp_path):
    path = tmp_path / "snapshot.safetensors"
    weight = gpumemd.open_pool("p", "host").tensor("w", 2**20).fill_(3)
    control("snapshot", "p", path)
    assert bits(gpumemd.load("good", path, "host").tensors()) == bits({"w": weight})
    with path.open("r+b") as file:
        file.seek(3 * 2**20)
        file.write(b"\1")
    assert "in 'w', fail their checksum" in control("load", "bad", path, status=1)
    assert pool_names() == ["good", "p"]


def load_in_c(path, device, progress):
    """Calls `progress` once the pool has its memory, and returns the pool."""
    arguments = _native.connect(), b"m", os.fsencode(path), device.encode()
    callback = _abi.LoadCallback(lambda done, total, _: total == 0 or done > 0 or progress())
    handle = _native.Handle("pool", _native.library.gpumemd_pool_load, *arguments, callback, None)
    return gpumemd.Pool(handle, "m")


def test_a_load_that_is_cancelled_or_overtaken_by_a_write_leaves_no_pool(folder):
    with pytest.raises(gpumemd.Error, match="cancelled"):
        load_in_c(folder, "host", lambda: False)
    with pytest.raises(gpumemd.Error, match="changed while it was being read"):
        load_in_c(folder, "host", lambda: os.utime(folder / FIRST, (1, 1)) is None)
    assert pool_names() == []


def stall_midway(pipe, folder, device):
    load_in_c(folder, device, lambda: (pipe.send("loading"), signal.pause()))


def test_a_killed_loader_leaves_no_pool(folder, device):
    with Process(stall_midway, folder, device) as loader:
        loader.receive()
        assert int(pools()["m"]["sizeBytes"]) > 0
    eventually(lambda: pool_names() == [])


def test_of_eight_that_wait_for_a_killed_loader_one_takes_over(folder, device):
    command = ["gpumemctl", "load", "m", folder, "--device", device]
    with contextlib.ExitStack() as stack:
        loader = stack.enter_context(Process(stall_midway, folder, device))
        loader.receive()
        others = [
            stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            for _ in range(8)
        ]
        assert all("waiting for the pool's writer" in each.stderr.readline() for each in others)
        loader.kill()
        assert [each.wait(60) for each in others] == [0] * 8
    assert (pools()["m"]["version"], pools()["m"]["segmentCount"]) == ("1", 1)
    assert bits(gpumemd.load("m", folder).tensors()) == bits(all_of(folder))


def test_loaded_tensors_are_guarded_and_a_shared_base(tmp_path, device):
    torch.manual_seed(0)
    save_file(torch.nn.Linear(2048, 2048).state_dict(), tmp_path / "base.safetensors")
    control("load", "base", tmp_path, "--device", device)
    for step in range(2):
        frozen = torch.nn.Linear(2048, 2048, device="meta").requires_grad_(False)
        tensors = gpumemd.open_pool("base", device, read_only=True).tensors()
        frozen.load_state_dict(tensors, assign=True)
        with pytest.raises(gpumemd.Error, match="unshare"):
            frozen.reset_parameters()
        model = torch.nn.Sequential(frozen, torch.nn.Linear(2048, 1, device=device))
        optimizer = torch.optim.SGD(model.parameters())
        with gpumemd.resume("job", model, optimizer) as run:
            assert run.step == step
            model(torch.ones(2048, device=device)).backward()
            optimizer.step()
            run.commit()
        assert frozen.weight.data_ptr() == tensors["weight"].data_ptr()
    assert all(int(pools()[name]["sizeBytes"]) < 12 * MIB for name in ("job", "job.copies"))


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


def test_a_job_copies_the_shared_tensors_that_a_successor_would_lack(tmp_path, device):
    saved = {name: torch.full([4], float(i)) for i, name in enumerate("abcde")}
    save_file(saved, tmp_path / "base.safetensors")
    for step in range(3):
        tensors = gpumemd.load("base", tmp_path, device).tensors()
        model, holder = torch.nn.Linear(4, 1, device=device), Holder(tensors["a"])
        model.kept = torch.nn.Parameter(tensors["b"], False)
        model.swapped = torch.nn.Parameter(tensors["c"], False)
        model.late = torch.nn.Parameter(torch.zeros(4, device=device), False)
        optimizer = torch.optim.SGD(model.parameters())
        with gpumemd.resume("job", model, optimizer, extra={"holder": holder}) as run:
            assert run.step == step
            if step == 0:
                model.late.data = tensors["e"]
            if step == 1:
                model.swapped.data = tensors["d"]
            found = holder.tensor, model.kept, model.swapped, model.late
            assert [each[0].item() for each in found] == [0, 1, 3 if step else 2, 4]
            assert model.kept.data_ptr() == tensors["b"].data_ptr()
            run.commit()


def halve(tensors: list[torch.Tensor]) -> None:
    torch._foreach_mul_(tensors, 0.5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_foreach_functions_are_guarded_and_can_still_be_compiled(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    own, weight = torch.ones(2), gpumemd.load("m", tmp_path, "cpu").tensor("w")
    with pytest.raises(gpumemd.Error, match="_foreach_mul_ would write to 'w'"):
        halve([own, weight])
    torch.compile(halve, backend="aot_eager", fullgraph=True)([own])
    (torch.jit.script(halve) if hasattr(torch.jit, "script") else halve)([own])
    assert own.tolist() == [0.25, 0.25]
