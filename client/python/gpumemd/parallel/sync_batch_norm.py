"""SyncBatchNorm, and the functions that put it into a model."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm

from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.parallel._function import batch_norm

_STOCK = ("torch.nn.modules.", "builtins")


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation whose training statistics cover the batches of all ranks.

    `process_group` is a torch process group or a gpumemd Communicator; by default it is torch's
    default group, or this process alone. `channel_last` takes the input's last dimension for the
    channels; tensors in `torch.channels_last` format do not need it. `fuse_relu` ends with a ReLU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if momentum is not None and not momentum >= 0:
            raise InvalidArgumentError(f"momentum is {momentum}; make it 0 or more, or None")
        if channel_last not in (False, True) or fuse_relu not in (False, True):
            raise InvalidArgumentError(
                "channel_last and fuse_relu are True or False; give device and dtype by keyword"
            )
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    @classmethod
    def convert_sync_batchnorm(
        cls, module: torch.nn.Module, process_group: Any = None
    ) -> torch.nn.Module:
        """PyTorch's name for `convert_syncbn_model`."""
        return convert_syncbn_model(module, process_group)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise InvalidArgumentError(
                f"a batch norm's input needs at least 2 dimensions, and this has {input.dim()}"
            )

    def forward(self, input: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        """`z`, shaped like the input, is added to the result before the ReLU."""
        if z is not None or input.ndim < 2:
            self._check_input_dim(input)
            if z is not None and (z.shape != input.shape or z.device != input.device):
                raise InvalidArgumentError(
                    f"z is {tuple(z.shape)} on {z.device}; make it {tuple(input.shape)} on "
                    f"{input.device}, like the input"
                )
        if self.channel_last:
            input, z = input.movedim(-1, 1), None if z is None else z.movedim(-1, 1)
        compiling = torch.compiler.is_compiling()
        tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        if not self.training and (compiling or tracing or (z is None and not self.fuse_relu)):
            output = self._evaluate(input, z)
        elif tracing:
            raise Error("a SyncBatchNorm cannot be traced while it trains; call eval() first")
        elif compiling:
            output = torch.compiler.disable(batch_norm)(self, input, z)  # type: ignore[no-untyped-call, unused-ignore]
        else:
            output = batch_norm(self, input, z)
        return output.movedim(1, -1) if self.channel_last else output

    def _evaluate(self, x: torch.Tensor, z: torch.Tensor | None) -> torch.Tensor:
        """In PyTorch's own operators, which compilers and exporters know."""
        mean, variance = self.running_mean, self.running_var
        output = torch.nn.functional.batch_norm(
            x, mean, variance, self.weight, self.bias, mean is None, 0.0, self.eps
        )
        if z is not None:
            output = (output + z).to(x.dtype)
        return output.relu() if self.fuse_relu else output


def convert_syncbn_model(
    module: torch.nn.Module, process_group: Any = None, channel_last: bool = False
) -> torch.nn.Module:
    """Replaces each batch norm in `module` by a SyncBatchNorm, and returns the result.

    The new layers hold the same parameters and buffers, so an existing optimizer stays valid, and
    a layer that is used in two places is still one layer. A SyncBatchNorm stays, and takes
    `process_group` if that is given.
    """
    converted: dict[torch.nn.Module, torch.nn.Module] = {}
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm):
            converted[layer] = _convert(name, layer, channel_last)
    for layer in converted.values() if process_group is not None else ():
        layer.process_group = process_group
    for parent in list(module.modules()):
        for name, child in parent._modules.items():
            if child in converted:
                parent._modules[name] = converted[child]
    return converted.get(module, module)


def _convert(name: str, layer: _BatchNorm, channel_last: bool) -> torch.nn.Module:
    if isinstance(layer, torch.nn.modules.lazy.LazyModuleMixin):
        raise InvalidArgumentError(f"the batch norm {name!r} is lazy; run one forward pass first")
    if isinstance(layer, SyncBatchNorm):
        return layer
    own = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith(_STOCK)]
    dropped = {
        key
        for kind in own
        for key, value in vars(kind).items()
        if isinstance(value, property) or (callable(value) and hasattr(_BatchNorm, key))
    } - {"__init__", "_check_input_dim"}
    if dropped:
        raise InvalidArgumentError(
            f"the batch norm {name!r} is a {type(layer).__name__} with a {min(dropped)} of its "
            "own, which converting would drop; derive it from SyncBatchNorm, or leave it out"
        )
    result = SyncBatchNorm.__new__(SyncBatchNorm)
    # The whole state carries over: tensors, mode, hooks and the user's attributes.
    vars(result).update(vars(layer))
    result.process_group = getattr(layer, "process_group", None)
    result.channel_last = channel_last
    result.fuse_relu = False
    return result


def create_syncbn_process_group(group_size: int) -> Any:
    """Splits torch's default group into runs of `group_size` ranks, and returns this rank's.

    All ranks must call it. A size of 0 gives None, which stands for the whole group.
    """
    if group_size == 0:
        return None
    size = dist.get_world_size()
    if group_size < 0 or size % group_size:
        raise InvalidArgumentError(f"group_size is {group_size}; make it divide the {size} ranks")
    groups = [
        dist.new_group(list(range(first, first + group_size)))
        for first in range(0, size, group_size)
    ]
    return groups[dist.get_rank() // group_size]
