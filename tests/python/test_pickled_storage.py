"""Tensors inside a snapshot's pickled state."""

import pickle

import pytest
import torch

from gpumemd._resume import pickled_storage, stored_state

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "dtype",
    ["float32", "bfloat16", "complex64", "int64", "bool", "uint16", "float8_e4m3fn"],
)
def test_tensors_come_back_with_their_values_and_layout(dtype, device):
    whole = torch.arange(24.0, device=device).view(4, 6).to(getattr(torch, dtype))
    for tensor in whole, whole[1:, ::2].T, whole[2, 3], whole.new_empty(0):
        found = stored_state.loads(pickle.dumps(tensor), whole.device)
        assert (found.dtype, found.device) == (tensor.dtype, tensor.device)
        assert (found.stride(), found.tolist()) == (tensor.stride(), tensor.tolist())


class Prints:
    def __reduce__(self):
        return print, ("it ran",)


def test_a_damaged_storage_or_one_that_names_a_function_is_refused(capsys):
    _, (stored,) = torch.ones(4).untyped_storage().__reduce__()
    assert pickled_storage.load(CPU, stored)._untyped_storage.nbytes() == 16
    for changed in stored[:-1], stored + b"\0", pickle.dumps(Prints()) + stored:
        with pytest.raises(pickle.UnpicklingError, match=r"damaged|builtins\.print has no place"):
            pickled_storage.load(CPU, changed)
    assert not capsys.readouterr().out
