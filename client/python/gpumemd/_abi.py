"""gpumemd.h, in ctypes."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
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

CACHE_LABEL, SOURCE_LABEL = "gpumemd/cache", "gpumemd/source"  # See proto/pool_labels.h.
POOL_DURABLE, POOL_READ_ONLY, POOL_ADOPT, POOL_STAGED, POOL_SHARED = 1, 2, 4, 8, 16
RULE_ADAM, RULE_SGD, RULE_LAMB, RULE_NOVOGRAD, RULE_ADAGRAD, RULE_MUON = range(6)
MASTER_FOLLOWING, MASTER_LEADING, MASTER_REMAINDER = range(3)
SUM_OF_SQUARES, LARGEST_MAGNITUDE = 0, 1
GROUP_FLAGS = {
    "decoupled_decay": 1,
    "bias_correction": 2,
    "gradient_averaging": 4,
    "nesterov": 8,
    "always_adapt": 16,
    "max_norm": 32,
    "norm_starts_at_zero": 64,
    "unscale_gradients": 128,
    "maximize": 256,
}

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


class GroupOptions(Structure):
    _fields_ = (
        *_all(c_double, "learning_rate beta1 beta2 epsilon weight_decay dampening"),
        ("flags", c_uint32),
        ("device_learning_rate", c_void_p),
    )


class StateArray(Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int32), ("scales", c_void_p))


class Parameter(Structure):
    _fields_ = (
        *_all(c_int32, "dtype gradient_dtype"),
        ("size", c_uint64),
        *_all(c_void_p, "weight gradient"),
        *_all(StateArray, "master first_moment second_moment"),
        *_all(c_void_p, "gradient_norm step_count mask"),
        *_all(c_int32, "masked master_kind"),
        *_all(c_uint32, "group replicas"),
    )


class ParameterDetails(Structure):
    _fields_ = (
        ("largest_moment", StateArray),
        *_all(c_uint32, "rows columns"),
        *_all(c_int32, "column_major sharded"),
        ("key", c_uint64),
    )


class MuonOptions(Structure):
    _fields_ = (
        *_all(c_void_p, "shards replicas"),
        ("scratch_limit", c_uint64),
        ("ranks_agree", c_int32),
    )


class NamedOption(Structure):
    _fields_ = (("group", c_uint64), ("name", c_char_p), ("value", c_double))


class StepInput(Structure):
    _fields_ = (
        ("groups", POINTER(GroupOptions)),
        ("group_count", c_uint64),
        ("gradients", c_void_p),
        *_all(c_double, "gradient_factor max_grad_norm"),
        ("mesh", POINTER(c_void_p)),
        ("mesh_count", c_uint64),
        *_all(c_void_p, "loss_scale found_inf squared_norm report overflow"),
    )


class LossScaleOptions(Structure):
    _fields_ = (
        *_all(c_double, "growth_factor backoff_factor"),
        *_all(c_int32, "growth_interval hysteresis"),
        ("min_scale", c_double),
    )


class Operands(Structure):
    _fields_ = _all(c_void_p, "data dtypes")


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
    "state_array_decode": [_P, _N, _P],
    "state_array_encode": [_P, _N, _P],
    "optimizer_create": [_S, c_int32, _P, _N, _P, _P],
    "optimizer_create_with": [_S, c_int32, _P, _P, _N, _P, _P, _P],
    "optimizer_describe": [_P, _P, _P],
    "optimizer_step": [_P, _P, _P],
    "optimizer_step_with": [_P, _P, _P, _N, _P, _P],
    "optimizer_squared_norm": [_P, _P, _P, _P],
    "optimizer_set_mask": [_P, _N, _P, _P],
    "loss_scale_update": [_S, _P, _P, _P],
    "multi_tensor_create": [_S, _P, _N, _P, _P],
    "multi_tensor_reduce": [_P, c_int32, _P, _P, _P, _P],
    "multi_tensor_clip": [_P, c_int32, _P, c_double, _P, _P],
    "multi_tensor_axpby": [_P, c_double, _P, c_double, _P, _P, _P, _P, _P],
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
    "optimizer_release": (None, [_P]),
    "multi_tensor_release": (None, [_P]),
}
