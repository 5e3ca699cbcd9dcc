"""gpumemd.h, in ctypes."""

from ctypes import (
    CFUNCTYPE,
    Structure,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

POOL_DURABLE, POOL_READ_ONLY, POOL_ADOPT, POOL_STAGED, POOL_SHARED = 1, 2, 4, 8, 16
RUN_FRESH, RUN_STANDBY = 1, 2

WaitCallback = CFUNCTYPE(c_int, c_char_p, c_void_p)


def _all(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class TensorSpec(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_all(c_int32, "dtype rank"),
        *_all(c_void_p, "shape strides"),
    )


class TensorInfo(Structure):
    _fields_ = (
        ("spec", TensorSpec),
        ("data", c_void_p),
        ("bytes", c_uint64),
        *_all(c_int32, "gpu read_only"),
    )


class PoolOptions(Structure):
    _fields_ = (
        ("flags", c_uint32),
        ("wait_seconds", c_double),
        ("on_wait", WaitCallback),
        ("on_wait_context", c_void_p),
        ("ttl_seconds", c_double),
        ("owner", c_char_p),
        ("shared_with", c_void_p),
        ("shared_with_count", c_uint64),
        ("labels", c_void_p),
        ("label_count", c_uint64),
    )


class AdamOptions(Structure):
    _fields_ = (
        *_all(c_double, "learning_rate beta1 beta2 epsilon weight_decay"),
        *_all(c_int32, "adam_w_mode bias_correction"),
    )


class Parameter(Structure):
    _fields_ = (
        ("dtype", c_int32),
        ("group", c_uint32),
        ("size", c_uint64),
        *_all(c_void_p, "weight gradient exp_avg exp_avg_sq step_count mask"),
        ("masked", c_int32),
    )


class StepInput(Structure):
    _fields_ = (
        ("groups", c_void_p),
        ("group_count", c_uint64),
        ("gradients", c_void_p),
        *_all(c_double, "gradient_factor max_grad_norm"),
        *_all(c_void_p, "loss_scale found_inf report"),
    )


class Trained(Structure):
    _fields_ = (
        ("weight", c_uint64),
        *_all(c_uint32, "optimizer group"),
        ("masked", c_int32),
    )


class RunSpec(Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("weight_count", c_uint64),
        ("buffers", c_void_p),
        ("buffer_count", c_uint64),
        ("trained", c_void_p),
        ("trained_count", c_uint64),
        ("settings", c_void_p),
        ("setting_count", c_uint64),
        ("optimizer_count", c_uint32),
    )


class RunOptions(Structure):
    _fields_ = (
        ("flags", c_uint32),
        ("on_wait", WaitCallback),
        *_all(c_void_p, "on_wait_context group stream"),
    )


class RunInfo(Structure):
    _fields_ = (
        *_all(c_uint64, "step deaths"),
        ("age_seconds", c_double),
        ("state", c_void_p),
        ("state_bytes", c_uint64),
        *_all(c_int32, "resumed repaired"),
    )


_P, _N, _S = c_void_p, c_uint64, c_char_p

# The arguments of the functions that return a status code.
FALLIBLE: dict[str, list[Any]] = {
    "dtype_parse": [_S, _P],
    "connect": [_S, _P],
    "pool_open": [_P, _S, _S, _P, _P],
    "pool_delete": [_P],
    "pool_gpu": [_P, _P],
    "pool_read_only": [_P, _P],
    "pool_publish": [_P],
    "pool_finish_loading": [_P],
    "pool_wait_for_version": [_P, _N, c_double, _P],
    "pool_sleep": [_P, c_int32, c_double, _P],
    "pool_wake": [_P, _P],
    "pool_asleep": [_P, _P],
    "pool_safe_point": [_P, c_double],
    "pool_get_or_create_tensors": [_P, _P, _N, _P],
    "pool_find_tensors": [_P, _P, _N, _P],
    "pool_list_tensors": [_P, _N, _P, _P],
    "tensor_describe": [_P, _P],
    "tensors_export": [_P, _N, _P],
    "adam_create": [_S, _P, _N, _P, _P],
    "adam_step": [_P, _P, _P],
    "adam_prune": [_P, _N, _N, _P],
    "adam_parameters": [_P, _P, _N],
    "run_resume": [_P, _S, _S, _P, _P, _P],
    "run_describe": [_P, _P],
    "run_pool": [_P, _P],
    "run_optimizer": [_P, c_uint32, _P],
    "run_begin": [_P, _S, _N, _P],
    "run_commit": [_P, _S, _N, _P],
    "run_close": [_P, _P],
    "run_finish": [_P, _P],
}

# The result and arguments of the others.
INFALLIBLE: dict[str, tuple[Any, list[Any]]] = {
    "last_error": (_S, []),
    "version": (_S, []),
    "dtype_name": (_S, [c_int32]),
    "client_release": (None, [_P]),
    "pool_release": (None, [_P]),
    "tensors_release": (None, [_P, _N]),
    "export_release": (None, [_P]),
    "adam_release": (None, [_P]),
    "run_release": (None, [_P]),
}
