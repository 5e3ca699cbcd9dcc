"""gpumemd/c/run.h, in ctypes."""

from ctypes import (
    CFUNCTYPE,
    Structure,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)

from gpumemd import _native
from gpumemd._abi import TensorSpec, WaitCallback, _all

RUN_FRESH, RUN_STANDBY, RUN_FIRST_FALLBACK_IS_OWN, RUN_NO_HOST_COPIES = 1, 2, 4, 8
RUN_KEEP_FIRST_STATE, RUN_CHECKPOINT_IS_NAMED = 16, 32
STATE_WEIGHT, STATE_OPTIMIZER, STATE_BUFFER = range(3)
STATE_ON_HOST, STATE_FROZEN, STATE_ALLOW_NON_FINITE = 1, 2, 4
STATE_SLICE, STATE_PER_RANK, STATE_BITS = 8, 16, 32
SOURCES = (None, "live", "host", "snapshot")
REQUEST_NONE, REQUEST_APPLIED, REQUEST_APPLIED_EARLIER = range(3)

SnapshotCheck = CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_int32, c_void_p)


class StateTensor(Structure):
    _fields_ = (
        ("spec", TensorSpec),
        ("role", c_int32),
        ("flags", c_uint32),
        ("data", c_void_p),
        ("storage", c_char_p),
        *_all(c_uint64, "storage_offset storage_bytes"),
        *_all(c_char_p, "whole scales"),
        ("whole_rank", c_int64),
        *_all(c_void_p, "whole_shape whole_strides"),
        *_all(c_uint64, "slice_start slice_count"),
        *_all(c_char_p, "shared_pool shared_name"),
    )


class StateTable(Structure):
    _fields_ = (
        ("tensors", c_void_p),
        ("tensor_count", c_uint64),
        ("settings", c_void_p),
        ("setting_count", c_uint64),
        ("description", c_void_p),
        ("description_bytes", c_uint64),
    )


class RunOptions(Structure):
    _fields_ = (
        ("flags", c_uint32),
        ("on_wait", WaitCallback),
        *_all(c_void_p, "on_wait_context group stream"),
        ("first_step", c_uint64),
        ("fallbacks", c_void_p),
        ("fallback_count", c_uint64),
        ("check_snapshot", SnapshotCheck),
        ("check_snapshot_context", c_void_p),
    )


class RunMoreOptions(Structure):
    _fields_ = (
        ("copy_every", c_uint64),
        ("ttl_seconds", c_double),
        *_all(c_char_p, "go_back checkpoint_lineage fingerprint"),
    )


class RunInfo(Structure):
    _fields_ = (
        *_all(c_uint64, "step deaths"),
        ("age_seconds", c_double),
        ("state", c_void_p),
        ("state_bytes", c_uint64),
        *_all(c_int32, "resumed repaired"),
        *_all(c_char_p, "snapshot lost"),
        ("snapshot_ranks", c_int32),
    )


class RunProgressInfo(Structure):
    _fields_ = (
        ("usable_step", c_uint64),
        ("copied_step", c_int64),
        ("copy_every", c_uint64),
        ("diverged_at", c_int64),
        *_all(c_char_p, "divergence unprotected"),
        ("steps_lost", c_uint64),
        *_all(c_int32, "source request"),
        ("request_note", c_char_p),
    )


_P, _N, _S = c_void_p, c_uint64, c_char_p

_native.declare(
    {
        "launch_describe": [_S, _P, _P, _P],
        "run_open": [_P, _S, _S, _P, _P, _P],
        "run_attach": [_P, _P, _P],
        "run_describe": [_P, _P],
        "run_progress": [_P, c_int32, _P],
        "run_lineage": [_P, _P],
        "run_table": [_P, _P],
        "run_set_table": [_P, _P],
        "run_set_data": [_P, _P, _N],
        "run_storages": [_P, _P, _N, _P],
        "run_pool": [_P, _P],
        "run_begin": [_P, _S, _N, _P],
        "run_before_update": [_P, _P],
        "run_commit": [_P, _S, _N, _P],
        "run_protect": [_P],
        "run_close": [_P, _P],
        "run_finish": [_P, _P],
        "poison_runs": [_S],
    },
    {"run_release": (None, [_P])},
)
