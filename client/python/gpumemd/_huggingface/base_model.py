"""Identifies the pretrained weights that a script starts from.

Only what `from_pretrained` read from files counts. Anything else may be random, and so may differ
each time that the same script runs.
"""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from gpumemd import _shards

# How many evenly spaced values of each weight are hashed.
_SAMPLES = 4096
# An adapter that is initialised in any other way, such as PiSSA's, rewrites the layer under it.
_PLAIN_INITIALISATIONS = (True, False, "gaussian")


def facts(model: torch.nn.Module, what: str) -> dict[str, str]:
    """Returns the name and a hash of the weights, where known. Collective for a sharded model."""
    found = {}
    parts = list(_pretrained_parts(model))
    if names := [_short_name(part.name_or_path) for part in parts if part.name_or_path]:
        found[f"the {what}"] = " and ".join(map(repr, names))
    if samples := [sample for part in parts for sample in _samples(part, _rewritten(model))]:
        digest = hashlib.sha256()
        for sample in samples:
            digest.update(sample.numpy().tobytes())
        found[f"the hash of the {what}'s weights"] = digest.hexdigest()[:16]
    return found


def source_of(model: torch.nn.Module) -> str:
    """The name or folder that the model was loaded from, or the empty string."""
    return next((str(part.name_or_path) for part in _pretrained_parts(model)), "")


def _pretrained_parts(module: torch.nn.Module) -> Iterator[Any]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_parts(child)


def _short_name(name: str) -> str:
    """A folder goes by its own name, since each node may have its copy in another place."""
    return os.path.basename(os.path.abspath(name)) if os.path.isdir(name) else str(name)


def _rewritten(model: Any) -> set[int]:
    """The ids of the weights that an adapter has rewritten, perhaps by a random algorithm."""
    configs = getattr(model, "peft_config", {}).values()
    if all(getattr(each, "init_lora_weights", True) in _PLAIN_INITIALISATIONS for each in configs):
        return set()
    layers = [each.base_layer for each in model.modules() if "base_layer" in each._modules]
    return {id(weight) for layer in layers for weight in layer.parameters()}


def _samples(model: Any, rewritten: set[int]) -> Iterator[torch.Tensor]:
    """Leaves out the head, which scripts often initialise again."""
    body = model.base_model
    tables = {id(each.weight) for each in body.modules() if isinstance(each, torch.nn.Embedding)}
    loaded = [
        weight
        for weight in body.parameters()
        if getattr(weight, "_is_hf_initialized", False)
        and id(weight) not in rewritten
        and not weight.is_meta
        and weight.is_floating_point()
        and type(_shards.local(weight).data) is torch.Tensor
    ]
    # A script that writes to a few weights initialises layers again. One that writes to most of
    # them loads another base.
    unwritten = [weight for weight in loaded if not weight._version]
    for weight in unwritten if 2 * len(unwritten) > len(loaded) else loaded:
        values = weight.detach()
        if _shards.is_sharded(values):
            values = values.full_tensor()
        # New tokens add random rows to an embedding.
        values = (values[:1] if id(weight) in tables else values).flatten()
        # A copy, because memory that NumPy has once seen can no longer move into a pool.
        yield values[:: len(values) // _SAMPLES | 1].to("cpu", torch.float32, copy=True)
