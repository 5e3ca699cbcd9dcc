"""The table of gpumemd/state_table.h, as Python values."""

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from gpumemd import _native
from gpumemd._native import Handle, library
from gpumemd._resume import abi
from gpumemd.errors import InvalidArgumentError

Shape = tuple[int, ...]


class Slice(NamedTuple):
    whole_shape: Shape
    whole_strides: Shape  # Empty for row-major.
    start: int
    size: int


class Entry(NamedTuple):
    """A StateTensor, without its `data`."""

    name: str
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    role: int
    flags: int = 0  # Without STATE_SLICE, which follows from `slice`.
    storage: str = ""
    offset: int = 0
    storage_bytes: int = 0
    whole: str = ""
    slice: Slice | None = None
    scales: str = ""
    shared: tuple[str, str] | None = None  # The shared pool that holds it, and its name there.

    @property
    def on_host(self) -> bool:
        return bool(self.flags & abi.STATE_ON_HOST)


class Table(NamedTuple):
    entries: list[Entry]
    settings: Mapping[str, str]
    description: bytes


@functools.cache
def is_native(dtype: torch.dtype) -> bool:
    """Whether a table lists it as itself. A snapshot has no name for the rarer small floats."""
    if str(dtype).endswith(("fnuz", "fnu", "_x2")):
        return False
    try:
        _native.dtype_code(dtype)
    except InvalidArgumentError:
        return False
    return True


def carrier(dtype: torch.dtype) -> torch.dtype:
    """The dtype under which a table lists it: itself, or else an integer of its size."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return dtype if is_native(dtype) else integers[dtype.itemsize]


def row_major(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


@contextmanager
def native(table: Table) -> Iterator[Any]:
    """A pointer to a gpumemd_state_table, which is valid inside the block."""
    numbers = array("q", [0])
    for entry in table.entries:
        numbers.extend(entry.shape + entry.strides)
        if entry.slice is not None:
            numbers.extend(entry.slice.whole_shape + entry.slice.whole_strides)
    at = numbers.buffer_info()[0] + numbers.itemsize
    rows = []
    for entry in table.entries:
        name, rank = _native.encode(entry.name, "a tensor's name"), len(entry.shape)
        spec = name, _native.dtype_code(entry.dtype), rank, at, at + 8 * rank
        at += 16 * rank
        flags = entry.flags | abi.STATE_SLICE * (entry.slice is not None)
        row: tuple[Any, ...] = (
            *(spec, entry.role, flags, None),
            *(entry.storage.encode(), entry.offset, entry.storage_bytes),
            *(entry.whole.encode(), entry.scales.encode()),
        )
        if entry.slice is not None:
            shape, strides, start, size = entry.slice
            row += len(shape), at, at + 8 * len(shape) if strides else None, start, size
            at += 8 * (len(shape) + len(strides))
        elif entry.shared is not None:
            row += 0, None, None, 0, 0, *(each.encode() for each in entry.shared)
        rows.append(row)
    tensors = _native.struct_array(abi.StateTensor, rows)
    texts = [_native.encode(text, "a name") for pair in table.settings.items() for text in pair]
    settings = (ctypes.c_char_p * len(texts))(*texts)
    description = ctypes.create_string_buffer(table.description)
    yield ctypes.byref(
        abi.StateTable(
            *(ctypes.addressof(tensors), len(rows)),
            *(ctypes.addressof(settings), len(table.settings)),
            *(ctypes.addressof(description), len(table.description)),
        )
    )


def in_library(run: Handle) -> abi.StateTable:
    """The table that the run has now. It is valid until this is called again."""
    table = abi.StateTable()
    library.gpumemd_run_table(run, ctypes.byref(table))
    return table


def read(run: Handle) -> Table:
    table = in_library(run)
    rows = (abi.StateTensor * table.tensor_count).from_address(table.tensors or 0)
    pointers = (ctypes.c_char_p * (2 * table.setting_count)).from_address(table.settings or 0)
    texts = [text.decode(errors="replace") for text in pointers]
    return Table(
        [_entry(row) for row in rows],
        dict(zip(texts[::2], texts[1::2], strict=True)),
        ctypes.string_at(table.description or 0, table.description_bytes),
    )


def _numbers(address: int | None, count: int) -> Shape:
    return _reader_of(count)(address) if address and count else ()


@functools.cache
def _reader_of(count: int) -> Callable[[int], Shape]:
    unpack, at = struct.Struct(f"{count}q").unpack, (ctypes.c_int64 * count).from_address
    return lambda address: unpack(at(address))


@functools.cache
def _dtype(code: int) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, library.gpumemd_dtype_name(code).decode())
    return dtype


def _entry(row: abi.StateTensor) -> Entry:
    spec, flags, part = row.spec, row.flags, None
    name, rank, whole_name = spec.name.decode(), spec.rank, row.whole.decode()
    if flags & abi.STATE_SLICE:
        whole = _numbers(row.whole_shape, row.whole_rank)
        strides = _numbers(row.whole_strides, row.whole_rank)
        strides = () if strides == row_major(whole) else strides
        part = Slice(whole, strides, row.slice_start, row.slice_count)
    # By position, which is much quicker than by keyword.
    return Entry(
        name,
        _dtype(spec.dtype),
        _numbers(spec.shape, rank),
        _numbers(spec.strides, rank),
        row.role,
        flags & ~abi.STATE_SLICE,
        row.storage.decode() or name,
        row.storage_offset,
        row.storage_bytes,
        "" if whole_name == name else whole_name,
        part,
        row.scales.decode(),
        (row.shared_pool.decode(), row.shared_name.decode()) if row.shared_pool else None,
    )
