"""gpumemd.h, in ctypes. scripts/generate_abi.py writes this file; do not edit it.

A struct has no other attributes than its fields, so that a wrong name is an error.
"""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

ALLOCATOR_CACHING = 1
ALLOCATOR_ORDERED = 2

POOL_DURABLE = 1
POOL_READ_ONLY = 2
POOL_ADOPT = 4
POOL_STAGED = 8
POOL_SHARED = 16

ALL_REDUCE = 0
REDUCE = 1
BROADCAST = 2
ALL_GATHER = 3
REDUCE_SCATTER = 4
ALL_TO_ALL = 5
SEND_RECEIVE = 6
BARRIER = 7

TEXT_BYTES = 1024

RULE_ADAM = 0
RULE_SGD = 1
RULE_LAMB = 2
RULE_NOVOGRAD = 3
RULE_ADAGRAD = 4
RULE_MUON = 5

GROUP_DECOUPLED_DECAY = 1
GROUP_BIAS_CORRECTION = 2
GROUP_GRADIENT_AVERAGING = 4
GROUP_NESTEROV = 8
GROUP_ALWAYS_ADAPT = 16
GROUP_MAX_NORM = 32
GROUP_NORM_STARTS_AT_ZERO = 64
GROUP_UNSCALE_GRADIENTS = 128
GROUP_MAXIMIZE = 256

MASTER_FOLLOWING = 0
MASTER_LEADING = 1
MASTER_REMAINDER = 2

MEASURE_SUM_OF_SQUARES = 0
MEASURE_LARGEST_MAGNITUDE = 1

STATE_WEIGHT = 0
STATE_OPTIMIZER = 1
STATE_BUFFER = 2

STATE_ON_HOST = 1
STATE_FROZEN = 2
STATE_ALLOW_NON_FINITE = 4
STATE_SLICE = 8
STATE_PER_RANK = 16
STATE_BITS = 32

RUN_FRESH = 1
RUN_STANDBY = 2
RUN_FIRST_FALLBACK_IS_OWN = 4
RUN_NO_HOST_COPIES = 8
RUN_KEEP_FIRST_STATE = 16
RUN_CHECKPOINT_IS_NAMED = 32

REQUEST_NONE = 0
REQUEST_APPLIED = 1
REQUEST_APPLIED_EARLIER = 2

ZERO_NO_MASTERS = 0
ZERO_MASTER_COPY = 1
ZERO_MASTER_REMAINDERS = 2


class BufferReport(Structure):
    """gpumemd_buffer_report"""

    __slots__ = ()
    _fields_ = (
        ("pool", c_char_p),
        ("data", c_void_p),
        ("bytes", c_uint64),
        ("kind", c_int32),
        ("path", c_int32),
        ("calls", c_uint64),
        ("calls_on_path", c_uint64),
        ("reason", c_char_p),
    )


ReportCallback = CFUNCTYPE(None, POINTER(BufferReport), c_void_p)


class AllocatorHooks(Structure):
    """gpumemd_allocator_hooks"""

    __slots__ = ()
    _fields_ = (
        ("allocate", c_void_p),
        ("free", c_void_p),
        ("record_stream", c_void_p),
        ("empty_cache", c_void_p),
    )


class AllocatorCounters(Structure):
    """gpumemd_allocator_counters"""

    __slots__ = ()
    _fields_ = (
        ("allocations", c_uint64),
        ("frees", c_uint64),
        ("allocated_bytes", c_uint64),
        ("peak_allocated_bytes", c_uint64),
        ("reserved_bytes", c_uint64),
        ("failures", c_uint64),
        ("last_failure", c_char * 1024),
    )


AllocatorSetSleepCheck = CFUNCTYPE(c_int, c_void_p)


class BatchShape(Structure):
    """gpumemd_batch_shape"""

    __slots__ = ()
    _fields_ = (
        ("outer", c_int64),
        ("channels", c_int64),
        ("inner", c_int64),
        ("dtype", c_int32),
    )


class BatchNormInput(Structure):
    """gpumemd_batch_norm_input"""

    __slots__ = ()
    _fields_ = (
        ("shape", BatchShape),
        ("input", c_void_p),
        ("weight", c_void_p),
        ("saved", c_void_p),
        ("workspace", c_void_p),
        ("statistics", c_int32),
        ("parameter_dtype", c_int32),
    )


class BatchNormForwardArguments(Structure):
    """gpumemd_batch_norm_forward_arguments"""

    __slots__ = ()
    _fields_ = (
        ("output", c_void_p),
        ("bias", c_void_p),
        ("residual", c_void_p),
        ("running_mean", c_void_p),
        ("running_variance", c_void_p),
        ("batches", c_void_p),
        ("epsilon", c_double),
        ("momentum", c_double),
        ("running_dtype", c_int32),
        ("relu", c_int32),
    )


class BatchNormBackwardArguments(Structure):
    """gpumemd_batch_norm_backward_arguments"""

    __slots__ = ()
    _fields_ = (
        ("output_gradient", c_void_p),
        ("relu_output", c_void_p),
        ("input_gradient", c_void_p),
        ("residual_gradient", c_void_p),
        ("weight_gradient", c_void_p),
        ("bias_gradient", c_void_p),
    )


class TensorSpec(Structure):
    """gpumemd_tensor_spec"""

    __slots__ = ()
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", c_void_p),
        ("strides", c_void_p),
    )


class TensorInfo(Structure):
    """gpumemd_tensor_info"""

    __slots__ = ()
    _fields_ = (
        ("spec", TensorSpec),
        ("data", c_void_p),
        ("bytes", c_uint64),
        ("gpu", c_int32),
        ("read_only", c_int32),
    )


WaitCallback = CFUNCTYPE(c_int, c_char_p, c_void_p)


class PoolOptions(Structure):
    """gpumemd_pool_options"""

    __slots__ = ()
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


class Collective(Structure):
    """gpumemd_collective"""

    __slots__ = ()
    _fields_ = (
        ("kind", c_int32),
        ("dtype", c_int32),
        ("send", c_void_p),
        ("receive", c_void_p),
        ("count", c_uint64),
        ("op", c_int32),
        ("root", c_int32),
        ("to", c_int32),
        ("source", c_int32),
        ("stream", c_void_p),
    )


BoardCallback = CFUNCTYPE(c_int, c_char_p, c_void_p, c_void_p)


class CommunicatorOptions(Structure):
    """gpumemd_communicator_options"""

    __slots__ = ()
    _fields_ = (
        ("rank", c_int32),
        ("size", c_int32),
        ("rendezvous_directory", c_char_p),
        ("rendezvous_address", c_char_p),
        ("rendezvous_daemon", c_int32),
        ("rendezvous_board", BoardCallback),
        ("board_context", c_void_p),
        ("name", c_char_p),
        ("address", c_char_p),
        ("timeout_seconds", c_double),
        ("on_wait", WaitCallback),
        ("wait_context", c_void_p),
    )


ExternalGroupRun = CFUNCTYPE(c_int, c_void_p, POINTER(Collective), c_int32, c_void_p)

ExternalGroupSplit = CFUNCTYPE(c_int, c_void_p, POINTER(c_int32), c_void_p, c_void_p)

ExternalGroupNcclComm = CFUNCTYPE(c_void_p, c_void_p, c_int32)

ExternalGroupRelease = CFUNCTYPE(None, c_void_p)


class ExternalGroup(Structure):
    """gpumemd_external_group"""

    __slots__ = ()
    _fields_ = (
        ("rank", c_int32),
        ("size", c_int32),
        ("name", c_char_p),
        ("context", c_void_p),
        ("run", ExternalGroupRun),
        ("split", ExternalGroupSplit),
        ("nccl_comm", ExternalGroupNcclComm),
        ("nccl_gone", c_void_p),
        ("release", ExternalGroupRelease),
    )


class CommunicatorInfo(Structure):
    """gpumemd_communicator_info"""

    __slots__ = ()
    _fields_ = (
        ("rank", c_int32),
        ("size", c_int32),
        ("backend", c_char * 64),
    )


class GradientSpec(Structure):
    """gpumemd_gradient_spec"""

    __slots__ = ()
    _fields_ = (
        ("name", c_char_p),
        ("count", c_uint64),
        ("dtype", c_int32),
    )


class AveragerOptions(Structure):
    """gpumemd_averager_options"""

    __slots__ = ()
    _fields_ = (
        ("wire", c_int32),
        ("unbatched_copy", c_int32),
        ("keep_in_buckets", c_int32),
        ("symmetric", c_int32),
        ("bucket_bytes", c_uint64),
        ("pool", c_void_p),
        ("memory", c_void_p),
    )


class GroupOptions(Structure):
    """gpumemd_group_options"""

    __slots__ = ()
    _fields_ = (
        ("learning_rate", c_double),
        ("beta1", c_double),
        ("beta2", c_double),
        ("epsilon", c_double),
        ("weight_decay", c_double),
        ("dampening", c_double),
        ("flags", c_uint32),
        ("device_learning_rate", c_void_p),
    )


class StateArray(Structure):
    """gpumemd_state_array"""

    __slots__ = ()
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("scales", c_void_p),
    )


class Parameter(Structure):
    """gpumemd_parameter"""

    __slots__ = ()
    _fields_ = (
        ("dtype", c_int32),
        ("gradient_dtype", c_int32),
        ("size", c_uint64),
        ("weight", c_void_p),
        ("gradient", c_void_p),
        ("master", StateArray),
        ("first_moment", StateArray),
        ("second_moment", StateArray),
        ("gradient_norm", c_void_p),
        ("step_count", c_void_p),
        ("mask", c_void_p),
        ("masked", c_int32),
        ("master_kind", c_int32),
        ("group", c_uint32),
        ("replicas", c_uint32),
    )


class StepInput(Structure):
    """gpumemd_step_input"""

    __slots__ = ()
    _fields_ = (
        ("groups", POINTER(GroupOptions)),
        ("group_count", c_uint64),
        ("gradients", c_void_p),
        ("gradient_factor", c_double),
        ("max_grad_norm", c_double),
        ("mesh", POINTER(c_void_p)),
        ("mesh_count", c_uint64),
        ("loss_scale", c_void_p),
        ("found_inf", c_void_p),
        ("squared_norm", c_void_p),
        ("report", c_void_p),
        ("overflow", c_void_p),
    )


class ParameterDetails(Structure):
    """gpumemd_parameter_details"""

    __slots__ = ()
    _fields_ = (
        ("largest_moment", StateArray),
        ("rows", c_uint32),
        ("columns", c_uint32),
        ("column_major", c_int32),
        ("sharded", c_int32),
        ("key", c_uint64),
    )


class MuonOptions(Structure):
    """gpumemd_muon_options"""

    __slots__ = ()
    _fields_ = (
        ("shards", c_void_p),
        ("replicas", c_void_p),
        ("scratch_limit", c_uint64),
        ("ranks_agree", c_int32),
    )


class NamedOption(Structure):
    """gpumemd_named_option"""

    __slots__ = ()
    _fields_ = (
        ("group", c_uint64),
        ("name", c_char_p),
        ("value", c_double),
    )


class LossScaleOptions(Structure):
    """gpumemd_loss_scale_options"""

    __slots__ = ()
    _fields_ = (
        ("growth_factor", c_double),
        ("backoff_factor", c_double),
        ("growth_interval", c_int32),
        ("hysteresis", c_int32),
        ("min_scale", c_double),
    )


class Operands(Structure):
    """gpumemd_operands"""

    __slots__ = ()
    _fields_ = (
        ("data", c_void_p),
        ("dtypes", c_void_p),
    )


class StateTensor(Structure):
    """gpumemd_state_tensor"""

    __slots__ = ()
    _fields_ = (
        ("spec", TensorSpec),
        ("role", c_int32),
        ("flags", c_uint32),
        ("data", c_void_p),
        ("storage", c_char_p),
        ("storage_offset", c_uint64),
        ("storage_bytes", c_uint64),
        ("whole", c_char_p),
        ("scales", c_char_p),
        ("whole_rank", c_int64),
        ("whole_shape", c_void_p),
        ("whole_strides", c_void_p),
        ("slice_start", c_uint64),
        ("slice_count", c_uint64),
        ("shared_pool", c_char_p),
        ("shared_name", c_char_p),
    )


class StateTable(Structure):
    """gpumemd_state_table"""

    __slots__ = ()
    _fields_ = (
        ("tensors", c_void_p),
        ("tensor_count", c_uint64),
        ("settings", c_void_p),
        ("setting_count", c_uint64),
        ("description", c_void_p),
        ("description_bytes", c_uint64),
    )


SnapshotCheck = CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_int32, c_void_p)


class RunOptions(Structure):
    """gpumemd_run_options"""

    __slots__ = ()
    _fields_ = (
        ("flags", c_uint32),
        ("on_wait", WaitCallback),
        ("on_wait_context", c_void_p),
        ("group", c_void_p),
        ("stream", c_void_p),
        ("first_step", c_uint64),
        ("fallbacks", c_void_p),
        ("fallback_count", c_uint64),
        ("check_snapshot", SnapshotCheck),
        ("check_snapshot_context", c_void_p),
    )


class RunMoreOptions(Structure):
    """gpumemd_run_more_options"""

    __slots__ = ()
    _fields_ = (
        ("copy_every", c_uint64),
        ("ttl_seconds", c_double),
        ("go_back", c_char_p),
        ("checkpoint_lineage", c_char_p),
        ("fingerprint", c_char_p),
    )


class RunInfo(Structure):
    """gpumemd_run_info"""

    __slots__ = ()
    _fields_ = (
        ("step", c_uint64),
        ("deaths", c_uint64),
        ("age_seconds", c_double),
        ("state", c_void_p),
        ("state_bytes", c_uint64),
        ("resumed", c_int32),
        ("repaired", c_int32),
        ("snapshot", c_char_p),
        ("lost", c_char_p),
        ("snapshot_ranks", c_int32),
    )


class RunProgressInfo(Structure):
    """gpumemd_run_progress_info"""

    __slots__ = ()
    _fields_ = (
        ("usable_step", c_uint64),
        ("copied_step", c_int64),
        ("copy_every", c_uint64),
        ("diverged_at", c_int64),
        ("divergence", c_char_p),
        ("unprotected", c_char_p),
        ("steps_lost", c_uint64),
        ("source", c_int32),
        ("request", c_int32),
        ("request_note", c_char_p),
    )


class SnapshotInfo(Structure):
    """gpumemd_snapshot_info"""

    __slots__ = ()
    _fields_ = (
        ("written_bytes", c_uint64),
        ("total_bytes", c_uint64),
        ("step", c_uint64),
        ("done", c_int32),
        ("reserved", c_int32),
    )


class CopyOptions(Structure):
    """gpumemd_copy_options"""

    __slots__ = ()
    _fields_ = (
        ("owner", c_char_p),
        ("timeout_seconds", c_double),
        ("on_wait", WaitCallback),
        ("on_wait_context", c_void_p),
        ("stream", c_void_p),
    )


LoadCallback = CFUNCTYPE(c_int, c_uint64, c_uint64, c_void_p)


class SparseWeight(Structure):
    """gpumemd_sparse_weight"""

    __slots__ = ()
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("size", c_uint64),
        ("channel_stride", c_uint64),
        ("row_stride", c_uint64),
    )


ProgressCallback = CFUNCTYPE(c_int, c_double, c_void_p)


class SearchOptions(Structure):
    """gpumemd_search_options"""

    __slots__ = ()
    _fields_ = (
        ("seed", c_uint64),
        ("effort", c_double),
        ("seconds", c_double),
        ("progress", ProgressCallback),
        ("progress_context", c_void_p),
    )


class ZeroParameter(Structure):
    """gpumemd_zero_parameter"""

    __slots__ = ()
    _fields_ = (
        ("weight", c_void_p),
        ("size", c_uint64),
        ("group", c_uint32),
        ("dtype", c_int32),
        ("gradient_dtype", c_int32),
        ("state_dtype", c_int32),
        ("gradient_sync_dtype", c_int32),
        ("parameter_sync_dtype", c_int32),
        ("starts_bucket", c_int32),
    )


ZeroOptionsAllocate = CFUNCTYPE(c_void_p, c_int32, c_uint64, c_void_p)


class ZeroOptions(Structure):
    """gpumemd_zero_options"""

    __slots__ = ()
    _fields_ = (
        ("replicas", c_void_p),
        ("bucket_bytes", c_uint64),
        ("pipeline_size", c_int32),
        ("average_gradients", c_int32),
        ("contiguous_gradients", c_int32),
        ("contiguous_parameters", c_int32),
        ("overlap_parameter_sync", c_int32),
        ("masters", c_int32),
        ("scaled_states", c_int32),
        ("allocate", ZeroOptionsAllocate),
        ("context", c_void_p),
        ("reserved", c_void_p),
    )


class ZeroPlace(Structure):
    """gpumemd_zero_place"""

    __slots__ = ()
    _fields_ = (
        ("weight", c_void_p),
        ("gradient", c_void_p),
        ("last_bucket", c_uint32),
        ("has_master", c_int32),
    )


class ZeroState(Structure):
    """gpumemd_zero_state"""

    __slots__ = ()
    _fields_ = (
        ("first_moment", c_void_p),
        ("second_moment", c_void_p),
        ("master", c_void_p),
        ("step_count", c_int64),
    )


class ZeroSlice(Structure):
    """gpumemd_zero_slice"""

    __slots__ = ()
    _fields_ = (
        ("parameter", c_uint64),
        ("array", c_int32),
        ("dtype", c_int32),
        ("start", c_uint64),
        ("count", c_uint64),
        ("size", c_uint64),
        ("scale_count", c_uint64),
        ("data", c_void_p),
        ("scales", c_void_p),
    )


# The arguments of the functions that return a status code.
FALLIBLE: dict[str, list[Any]] = {
    "registration_create": [c_void_p, c_void_p, c_int32, c_void_p, c_void_p],
    "registration_may_use_nvls": [c_void_p, c_void_p],
    "registration_end": [c_void_p],
    "registration_report": [c_void_p, ReportCallback, c_void_p],
    "allocator_create": [c_uint32, c_void_p],
    "allocator_get_hooks": [c_void_p, c_void_p],
    "allocator_get_counters": [c_void_p, c_void_p],
    "allocator_pool": [c_void_p, c_int32, c_void_p, c_void_p],
    "allocator_keep": [c_void_p, c_void_p],
    "allocator_set_sleep_check": [c_void_p, AllocatorSetSleepCheck],
    "batch_norm_create": [c_void_p, c_void_p],
    "batch_norm_workspace_bytes": [c_void_p, c_void_p, c_void_p],
    "batch_norm_forward": [c_void_p, c_void_p, c_void_p, c_void_p],
    "batch_norm_backward": [c_void_p, c_void_p, c_void_p, c_void_p],
    "dtype_parse": [c_char_p, c_void_p],
    "connect": [c_char_p, c_void_p],
    "client_safe_point": [c_void_p, c_double],
    "pool_open": [c_void_p, c_char_p, c_char_p, c_void_p, c_void_p],
    "pool_delete": [c_void_p],
    "pool_gpu": [c_void_p, c_void_p],
    "pool_read_only": [c_void_p, c_void_p],
    "pool_label": [c_void_p, c_char_p, c_void_p],
    "pool_publish": [c_void_p],
    "pool_finish_loading": [c_void_p],
    "pool_wait_for_version": [c_void_p, c_uint64, c_double, c_void_p],
    "pool_sleep": [c_void_p, c_int32, c_double, c_void_p],
    "pool_wake": [c_void_p, c_void_p],
    "pool_asleep": [c_void_p, c_void_p],
    "pool_safe_point": [c_void_p, c_double],
    "pool_get_or_create_tensors": [c_void_p, c_void_p, c_uint64, c_void_p],
    "pool_find_tensors": [c_void_p, c_void_p, c_uint64, c_void_p],
    "pool_list_tensors": [c_void_p, c_uint64, c_void_p, c_void_p],
    "tensor_describe": [c_void_p, c_void_p],
    "tensors_export": [c_void_p, c_uint64, c_void_p],
    "communicator_create": [c_char_p, c_void_p, c_void_p],
    "communicator_wrap": [c_char_p, c_void_p, c_void_p],
    "communicator_on": [c_void_p, c_char_p, c_void_p],
    "communicator_split": [c_void_p, c_int32, c_int32, c_void_p],
    "communicator_close": [c_void_p],
    "communicator_abort": [c_void_p],
    "communicator_describe": [c_void_p, c_void_p],
    "communicator_placement": [c_void_p, c_void_p],
    "communicator_status": [c_void_p],
    "communicator_run": [c_void_p, c_void_p],
    "communicator_synchronize": [c_void_p, c_void_p],
    "averager_bytes_needed": [c_int32, c_void_p, c_uint64, c_void_p, c_void_p],
    "averager_create": [c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, c_void_p],
    "averager_home": [c_void_p, c_uint64, c_void_p],
    "averager_progress": [c_void_p, c_void_p, c_void_p],
    "averager_ready": [c_void_p, c_uint64, c_void_p, c_void_p],
    "averager_finish": [c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, c_void_p],
    "averager_fetch": [c_void_p, c_void_p, c_uint64, c_void_p],
    "averager_cancel": [c_void_p, c_void_p],
    "state_array_decode": [c_void_p, c_uint64, c_void_p],
    "state_array_encode": [c_void_p, c_uint64, c_void_p],
    "optimizer_create_with": [
        c_char_p,
        c_int32,
        c_void_p,
        c_void_p,
        c_uint64,
        c_void_p,
        c_void_p,
        c_void_p,
    ],
    "optimizer_describe": [c_void_p, c_void_p, c_void_p],
    "optimizer_step_with": [c_void_p, c_void_p, c_void_p, c_uint64, c_void_p, c_void_p],
    "optimizer_squared_norm": [c_void_p, c_void_p, c_void_p, c_void_p],
    "optimizer_set_mask": [c_void_p, c_uint64, c_void_p, c_void_p],
    "loss_scale_update": [c_char_p, c_void_p, c_void_p, c_void_p],
    "multi_tensor_create": [c_char_p, c_void_p, c_uint64, c_void_p, c_void_p],
    "multi_tensor_reduce": [c_void_p, c_int32, c_void_p, c_void_p, c_void_p, c_void_p],
    "multi_tensor_clip": [c_void_p, c_int32, c_void_p, c_double, c_void_p, c_void_p],
    "multi_tensor_axpby": [
        c_void_p,
        c_double,
        c_void_p,
        c_double,
        c_void_p,
        c_void_p,
        c_void_p,
        c_void_p,
        c_void_p,
    ],
    "launch_describe": [c_char_p, c_void_p, c_void_p, c_void_p],
    "run_open": [c_void_p, c_char_p, c_char_p, c_void_p, c_void_p, c_void_p],
    "run_attach": [c_void_p, c_void_p, c_void_p],
    "run_describe": [c_void_p, c_void_p],
    "run_progress": [c_void_p, c_int32, c_void_p],
    "run_lineage": [c_void_p, c_void_p],
    "run_table": [c_void_p, c_void_p],
    "run_set_table": [c_void_p, c_void_p],
    "run_set_data": [c_void_p, c_void_p, c_uint64],
    "run_tensors": [c_void_p, c_void_p, c_uint64, c_void_p],
    "run_storages": [c_void_p, c_void_p, c_uint64, c_void_p],
    "run_pool": [c_void_p, c_void_p],
    "run_begin": [c_void_p, c_void_p, c_uint64, c_void_p],
    "run_before_update": [c_void_p, c_void_p],
    "run_commit": [c_void_p, c_void_p, c_uint64, c_void_p],
    "run_protect": [c_void_p],
    "run_close": [c_void_p, c_void_p],
    "run_finish": [c_void_p, c_void_p],
    "poison_runs": [c_char_p],
    "snapshot_writer_create": [c_void_p],
    "snapshot_writer_start": [c_void_p, c_void_p, c_char_p, c_int32, c_void_p],
    "snapshot_writer_wait": [c_void_p, c_double, c_void_p],
    "copy_weights": [
        c_void_p,
        c_char_p,
        c_void_p,
        c_void_p,
        c_uint64,
        c_char_p,
        c_void_p,
        c_void_p,
    ],
    "pool_load": [c_void_p, c_char_p, c_char_p, c_char_p, LoadCallback, c_void_p, c_void_p],
    "sparse_compute_mask": [c_char_p, c_void_p, c_int32, c_void_p, c_void_p, c_void_p],
    "sparse_pack_mask": [c_char_p, c_void_p, c_uint64, c_void_p, c_void_p],
    "sparse_unpack_mask": [c_char_p, c_void_p, c_uint64, c_void_p, c_void_p],
    "sparse_apply_masks": [c_char_p, c_void_p, c_uint64, c_void_p],
    "sparse_search": [
        c_char_p,
        c_void_p,
        c_uint64,
        c_uint64,
        c_void_p,
        c_void_p,
        c_void_p,
        c_void_p,
    ],
    "sparse_compress": [
        c_char_p,
        c_void_p,
        c_int32,
        c_uint64,
        c_void_p,
        c_void_p,
        c_void_p,
        c_void_p,
    ],
    "sparse_decompress": [
        c_char_p,
        c_void_p,
        c_void_p,
        c_int32,
        c_uint64,
        c_void_p,
        c_void_p,
        c_void_p,
    ],
    "sparse_quantize": [
        c_char_p,
        c_void_p,
        c_int32,
        c_uint64,
        c_uint64,
        c_void_p,
        c_void_p,
        c_void_p,
        c_void_p,
    ],
    "sparse_dequantize": [
        c_char_p,
        c_void_p,
        c_void_p,
        c_uint64,
        c_uint64,
        c_int32,
        c_void_p,
        c_void_p,
    ],
    "sparse_linear_create": [
        c_char_p,
        c_void_p,
        c_void_p,
        c_int32,
        c_uint64,
        c_uint64,
        c_void_p,
        c_void_p,
    ],
    "sparse_linear_tune": [c_void_p, c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, c_void_p],
    "sparse_linear_forward": [c_void_p, c_void_p, c_void_p, c_uint64, c_int32, c_void_p],
    "zero_create": [c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, c_void_p, c_void_p],
    "zero_create_from_slices": [
        c_void_p,
        c_void_p,
        c_uint64,
        c_void_p,
        c_void_p,
        c_uint64,
        c_void_p,
        c_void_p,
        c_void_p,
    ],
    "zero_plan_slices": [c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, c_uint64, c_void_p],
    "zero_list_slices": [c_void_p, c_void_p, c_uint64, c_void_p],
    "zero_move_slices": [c_void_p, c_void_p, c_uint64, c_void_p, c_void_p],
    "zero_gather_weights": [c_void_p, c_void_p],
    "zero_add_gradients": [c_void_p, c_void_p, c_uint64, c_void_p, c_void_p],
    "zero_finish_gradients": [c_void_p, c_void_p],
    "zero_zero_gradients": [c_void_p, c_void_p],
    "zero_accumulate_gradients": [c_void_p, c_void_p, c_uint64, c_void_p],
    "zero_share_gradient": [c_void_p, c_uint64],
    "zero_squared_norm": [c_void_p, c_void_p, c_void_p, c_void_p, c_void_p],
    "zero_step": [c_void_p, c_void_p, c_void_p],
    "zero_wait_for_parameter": [c_void_p, c_uint64, c_void_p],
    "zero_wait_for_parameters": [c_void_p, c_void_p],
    "zero_set_masks": [c_void_p, c_void_p, c_uint64, c_void_p],
    "zero_follow_weights": [c_void_p, c_uint64, c_void_p],
    "zero_read_state": [c_void_p, c_uint64, c_void_p, c_void_p],
    "zero_write_state": [c_void_p, c_uint64, c_void_p, c_void_p],
}

# The result and arguments of the others.
INFALLIBLE: dict[str, tuple[Any, list[Any]]] = {
    "last_error": (c_char_p, []),
    "version": (c_char_p, []),
    "registration_release": (None, [c_void_p]),
    "allocator_release": (None, [c_void_p]),
    "allocators_stop": (None, []),
    "batch_norm_release": (None, [c_void_p]),
    "dtype_name": (c_char_p, [c_int32]),
    "client_release": (None, [c_void_p]),
    "pool_release": (None, [c_void_p]),
    "export_release": (None, [c_void_p]),
    "tensors_release": (None, [c_void_p, c_uint64]),
    "communicator_release": (None, [c_void_p]),
    "averager_release": (None, [c_void_p]),
    "optimizer_release": (None, [c_void_p]),
    "multi_tensor_release": (None, [c_void_p]),
    "run_release": (None, [c_void_p]),
    "snapshot_writer_release": (None, [c_void_p]),
    "sparse_linear_release": (None, [c_void_p]),
    "zero_release": (None, [c_void_p]),
}
