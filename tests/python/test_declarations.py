"""Python's declarations of the C ABI, against what the C compiler makes of the headers."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from gpumemd import _abi, _native

INCLUDE = Path(__file__).parents[2] / "client/include"
STRUCTS = [each for each in vars(_abi).values() if hasattr(each, "_fields_")]
C_FIELDS = {("gpumemd_collective", "source"): "from"}
C_TYPES = {
    ctypes.c_char_p: "const char*",
    ctypes.c_double: "double",
    ctypes.c_int32: "int32_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_uint64: "uint64_t",
}
# The package fills or reads these as plain arrays: each item's size, and the fields in order.
ARRAYS = {
    "gpumemd_loss_scale": (4, "scale overflow good_steps overflows"),
    "gpumemd_masked_tensor": (8, "data dtype size mask"),
    "gpumemd_placement": (4, "intra_rank intra_size inter_rank inter_size"),
    "gpumemd_search_result": (8, "kept_before kept_after bound"),
    "gpumemd_zero_item": (8, "parameter data"),
}


def refuted(claims):
    """Those of the C expressions that the compiler finds false."""
    if not INCLUDE.exists() or not shutil.which("cc"):
        pytest.skip("needs the headers and a C compiler")
    assert claims
    source = '#include <stddef.h>\n#include "gpumemd/gpumemd.h"\n'
    source += "".join(f'_Static_assert({claim}, "claim {i}.");\n' for i, claim in enumerate(claims))
    command = ["cc", "-fsyntax-only", "-I", INCLUDE, "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    false = [claim for i, claim in enumerate(claims) if f"claim {i}." in done.stderr]
    assert bool(false) == bool(done.returncode), done.stderr
    return false


def claims_about(c_name, struct):
    yield f"sizeof({c_name}) == {ctypes.sizeof(struct)}"
    for name, kind in struct._fields_:
        field = C_FIELDS.get((c_name, name), name)
        value = f"(({c_name}*)0)->{field}"
        yield f"offsetof({c_name}, {field}) == {getattr(struct, name).offset}"
        yield f"sizeof({value}) == {ctypes.sizeof(kind)}"
        if kind in C_TYPES:
            yield f"_Generic({value}, {C_TYPES[kind]}: 1, default: 0)"


def test_each_struct_has_the_size_offsets_and_types_of_the_header():
    assert not refuted([claim for each in STRUCTS for claim in claims_about(each.__doc__, each)])


def test_a_struct_that_differs_from_the_header_is_found():
    class Wrong(ctypes.Structure):
        _fields_ = (("count", ctypes.c_int64), ("name", ctypes.c_char_p))

    assert len(refuted(list(claims_about("gpumemd_gradient_spec", Wrong)))) == 4


def test_each_constant_has_the_value_of_the_header():
    constants = {name: value for name, value in vars(_abi).items() if type(value) is int}
    assert not refuted([f"GPUMEMD_{name} == {value}" for name, value in constants.items()])


def test_the_structs_that_are_used_as_arrays_are_laid_out_as_arrays():
    claims = []
    for struct, (size, fields) in ARRAYS.items():
        claims.append(f"sizeof({struct}) == {size * len(fields.split())}")
        claims += [f"offsetof({struct}, {f}) == {size * i}" for i, f in enumerate(fields.split())]
    assert not refuted(claims)


def test_a_packer_gives_the_bytes_of_the_struct():
    shape = _abi.BatchShape(1, 2, 3, 4)
    assert _native.packer(_abi.BatchShape)(1, 2, 3, 4) == bytes(shape)
    packed = _native.packer(_abi.BatchNormInput)(bytes(shape), *range(5, 11))
    assert packed == bytes(_abi.BatchNormInput(shape, *range(5, 11)))
    assert _native.packer(_abi.StateArray)(1, 2, 3) == bytes(_abi.StateArray(1, 2, 3))


def test_a_field_that_the_header_lacks_is_refused():
    with pytest.raises(AttributeError, match="destination"):
        _abi.Collective(destination=1)
