"""A pruned model as one safetensors file."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.sparsity import _layers
from gpumemd.sparsity._compressed import Compressed, compress

_KEY = "gpumemd.sparsity"
_VERSION = 1
_PARTS = ("values", "metadata", "scales")


def _safetensors() -> Any:
    try:
        import safetensors.torch  # noqa: PLC0415
    except ImportError:
        raise ImportError("compressed files need safetensors; pip install safetensors") from None
    return safetensors


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def _pruned_dims(model: nn.Module) -> dict[torch.Tensor, int]:
    """The weights whose masks drop something, and the dimension of their inputs."""
    return {
        weight: _layers.input_dim(module)
        for module in model.modules()
        for key, weight in module.named_parameters(recurse=False)
        if (mask := module._buffers.get(_layers.mask_key(key))) is not None and not mask.all()
    }


def save_compressed(model: nn.Module, path: str | os.PathLike[str], *, int8: bool = False) -> None:
    """Writes the model's state_dict, with its pruned weights compressed and without its masks.

    With `int8`, their values are quantised, with a scale for each output channel. The file
    appears whole or not at all.
    """
    model = _layers.unwrap(model)
    dims = _pruned_dims(model)
    if not dims:
        raise Error("the model has no pruned weight; call ASP.prune_trained_model first")
    tensors: dict[str, torch.Tensor] = {}
    index: dict[str, Any] = {"version": _VERSION, "compressed": {}, "aliases": {}}
    first_names: dict[torch.Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if _layers.is_pruning_buffer(name.rpartition(".")[2]):
            continue
        if not isinstance(tensor, torch.Tensor):
            raise InvalidArgumentError(f"{name!r} is no tensor; use torch.save for this model")
        if first_names.setdefault(tensor, name) != name:
            index["aliases"][name] = first_names[tensor]
        elif tensor in dims:
            try:
                packed = compress(tensor, dim=dims[tensor], int8=int8)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"cannot compress {name!r}: {error}") from None
            dtype = str(packed.dtype).removeprefix("torch.")
            index["compressed"][name] = {"shape": packed.shape, "dtype": dtype, "dim": packed.dim}
            for part in _PARTS:
                if (value := getattr(packed, part)) is not None:
                    tensors[f"{name}.{part}"] = value.cpu()
        else:
            tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
    index["crc32"] = {name: _checksum(tensor) for name, tensor in tensors.items()}
    target = Path(path)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        partial.touch()  # Fails as open() would, where the folder is missing or read-only.
        mode = partial.stat().st_mode
        _safetensors().torch.save_file(tensors, partial, {_KEY: json.dumps(index)})
        partial.chmod(mode)  # safetensors leaves it to its owner alone, whatever the umask.
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load_compressed(
    path: str | os.PathLike[str], device: torch.device | str = "cpu"
) -> dict[str, torch.Tensor]:
    """Reads that file as the state_dict of a plain model, which ASP has not initialised."""
    safetensors, name = _safetensors(), os.fspath(path)
    try:
        with safetensors.safe_open(name, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise InvalidArgumentError(
                    "save_compressed did not write it; use safetensors.torch.load_file"
                )
            index = json.loads(text)
            if index["version"] != _VERSION:
                raise InvalidArgumentError(
                    f"its format is version {index['version']}, not {_VERSION}; upgrade gpumemd"
                )
            state = {}
            for key, expected in index["crc32"].items():
                tensor = file.get_tensor(key)
                if _checksum(tensor) != expected:
                    raise ValueError(f"{key!r} fails its checksum")
                state[key] = tensor.to(device)
        for key, form in index["compressed"].items():
            state[key] = Compressed(
                state.pop(f"{key}.values"),
                state.pop(f"{key}.metadata"),
                tuple(form["shape"]),
                getattr(torch, form["dtype"]),
                form["dim"],
                state.pop(f"{key}.scales", None),
            ).decompress()
        return state | {alias: state[key] for alias, key in index["aliases"].items()}
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cannot load {name!r}: {error}") from None
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(
            f"{name!r} is damaged or is no safetensors file ({error}); export it again", "DATA_LOSS"
        ) from None
