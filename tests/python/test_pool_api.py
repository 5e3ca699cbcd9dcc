import gc
import os
import subprocess
import sys

import pytest
import torch

import gpumemd


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def test_a_durable_tensor_outlives_its_killed_writer(daemon, device):
    writer = python(f"""
import os, torch, gpumemd
tensor = gpumemd.open_pool("kept", "{device}", durable=True).tensor("x", (2, 3), torch.int32)
print(tensor.copy_(torch.arange(6).view(2, 3)).sum().item(), flush=True)
os.kill(os.getpid(), 9)
""")
    assert (writer.returncode, writer.stdout) == (-9, "15\n"), writer.stderr
    pool = gpumemd.open_pool("kept", device, durable=True)
    found = pool.tensor("x", (2, 3), torch.int32)
    assert (found.device.type, found.tolist()) == (device, [[0, 1, 2], [3, 4, 5]])
    assert pool.tensor("x").data_ptr() == found.data_ptr()
    assert pool.names() == ["x"]


@pytest.mark.parametrize("shape", [(), (0, 4), (3, 5)])
def test_every_dtype_arrives_as_zeros_of_that_dtype(daemon, device, shape):
    pool = gpumemd.open_pool("dtypes", device)
    names = "float32 float16 bfloat16 float64 int8 int16 int32 int64 uint8 bool complex64"
    for name in [*names.split(), "complex128", "float8_e4m3fn", "float8_e5m2", "uint16"]:
        tensor = pool.tensor(name, shape, getattr(torch, name))
        assert (tensor.dtype, tensor.shape) == (getattr(torch, name), shape)
        assert not any(tensor.flatten().view(torch.uint8).tolist())


def test_a_tensor_keeps_its_pool_and_the_last_one_frees_it(daemon, device):
    tensor = gpumemd.open_pool("brief", device).tensor("x", 4).fill_(7)
    gc.collect()
    assert gpumemd.open_pool("brief", device).tensor("x").tolist() == [7] * 4
    del tensor
    assert gpumemd.open_pool("brief", device).names() == []


def test_deleting_a_pool_leaves_tensors_in_hand_valid(daemon, device):
    pool = gpumemd.open_pool("gone", device, durable=True)
    tensor = pool.tensor("x", 4).fill_(7)
    pool.delete()
    assert gpumemd.open_pool("gone", device).names() == []
    assert tensor.tolist() == [7] * 4
    with pytest.raises(gpumemd.Error, match="closed"):
        pool.tensor("x")


def test_works_without_pytorch(daemon):
    result = python("""
import sys
sys.modules["torch"] = None
import numpy, gpumemd
tensor = gpumemd.open_pool("plain", "host").tensor("x", (2, 3), numpy.int16)
numpy.asarray(tensor)[1] = 5
tensor.__dlpack__()
print(tensor, numpy.from_dlpack(tensor).tolist())
""")
    assert result.stderr == ""
    assert result.stdout == "gpumemd.Tensor('x', (2, 3), int16, host) [[0, 0, 0], [5, 5, 5]]\n"


@pytest.mark.parametrize("global_symbols", ["", "1"])
def test_loads_beside_pytorch_and_exits_cleanly(daemon, device, global_symbols):
    code = f"""
import torch, gpumemd
kept = gpumemd.open_pool("p", "{device}").tensor("x", 1 << 20)
print(kept.add_(1).sum().item())
kept.add_(1)
"""
    result = python(code, TORCH_USE_RTLD_GLOBAL=global_symbols)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1048576.0\n", "")


def test_the_library_exports_only_its_own_symbols():
    command = ["nm", "-DC", "--defined-only", "-j", os.environ["GPUMEMD_LIBRARY"]]
    symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "gpumemd_pool_open" in symbols
    assert [s for s in symbols.splitlines() if not s.startswith(("gpumemd_", "gpumemd::"))] == []


def test_no_daemon_says_how_to_start_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUMEMD_DIR", str(tmp_path))
    with pytest.raises(gpumemd.Error, match="gpumemctl up") as failure:
        gpumemd.open_pool("p", "host")
    assert failure.value.code == "UNAVAILABLE"


@pytest.mark.parametrize("name", ["tpu", "cuda:99", "cuda:-1", ""])
def test_an_unknown_device_is_refused(daemon, name):
    with pytest.raises(gpumemd.Error) as failure:
        gpumemd.open_pool("p", name)
    assert failure.value.code in ("INVALID_ARGUMENT", "NOT_FOUND")


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "code"),
    [
        ("x", (3, 2), "float32", "FAILED_PRECONDITION"),
        ("x", (2, 3), "float16", "FAILED_PRECONDITION"),
        ("y", None, None, "NOT_FOUND"),
        ("y", (-1,), "float32", "INVALID_ARGUMENT"),
        ("y", (2**62, 8), "float32", "INVALID_ARGUMENT"),
        ("y", (2**70,), "float32", "INVALID_ARGUMENT"),
        ("y", (2**38,), "float32", "RESOURCE_EXHAUSTED"),
        ("y", (1,), "float128", "INVALID_ARGUMENT"),
        ("x\0y", (2, 3), "float32", "INVALID_ARGUMENT"),
    ],
)
def test_a_bad_tensor_is_refused_and_leaves_nothing(daemon, device, name, shape, dtype, code):
    pool = gpumemd.open_pool("p", device)
    pool.tensor("x", (2, 3))
    with pytest.raises(gpumemd.Error) as failure:
        pool.tensor(name, shape, dtype)
    assert failure.value.code == code, failure.value
    assert pool.names() == ["x"]
