"""What a script finds in `grad` while a sharded optimizer holds the reduced gradients.

With None there, a hand-written clip would clip nothing and `p.grad = None` would discard nothing.
A stand-in has no memory. It refuses to be read, since that would take a collective which the other
ranks may never join, and it shows whether the script has dropped or zeroed it.
"""

import contextlib
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gpumemd._collectives.buckets import gradient_dtype
from gpumemd.errors import Error
from gpumemd.optimizers._zero import hooks


class ShardedGradient(torch.Tensor):
    """Has a gradient's shape, dtype and device, and no values."""

    _shared: types.SimpleNamespace  # With its aliases, such as `.data`.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment, unused-ignore]

    @classmethod
    def like(
        cls,
        tensor: torch.Tensor,
        shared: types.SimpleNamespace,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> "ShardedGradient":
        dtype, device = dtype or tensor.dtype, device or tensor.device
        with torch.inference_mode(False):  # It is kept for later steps.
            made: Any = cls._make_wrapper_subclass(
                cls, tensor.shape, tensor.stride(), dtype=dtype, device=device
            )
        made._shared = shared
        return made  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        aten = torch.ops.aten
        if func in (aten.detach.default, aten.alias.default):
            return cls.like(args[0], args[0]._shared)
        if func is aten._to_copy.default:  # Module.to converts each `grad` with its parameter.
            shared = types.SimpleNamespace(zeroed=False)
            return cls.like(args[0], shared, kwargs.get("dtype"), kwargs.get("device"))
        if func is aten.zero_.default:
            args[0]._shared.zeroed = True
            return args[0]
        if func is aten._foreach_zero_.default:
            for each in args[0]:
                each.zero_()
            return None
        raise Error(
            "a DistributedFusedAdam has divided this gradient among the ranks, so `grad` cannot be "
            f"read or changed (here by {func}); use its clip_grad_norm, grad_norm or "
            "unscale_grads, or change the gradient in a hook from Tensor.register_hook"
        )

    def __repr__(self) -> str:  # type: ignore[override, unused-ignore]
        return f"ShardedGradient(shape={list(self.shape)}, dtype={self.dtype})"


class StandIns:
    """One optimizer's. They are out of `grad` whenever autograd or the optimizer works there."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._made: dict[torch.Tensor, ShardedGradient] = {}
        # For each parameter that has its stand-in, what `grad` had: a view, or a local sum.
        self._covered: dict[torch.Tensor, torch.Tensor | None] = {}
        self._used: set[torch.Tensor] = set()  # Those that this rank has given a gradient.
        self._backward = -1

    def __del__(self) -> None:
        self._uncover()

    def before_gradient(self) -> None:
        """Autograd is about to add to a `grad`, or to return a gradient."""
        if self._backward != (backward := torch._C._current_graph_task_id()):
            self._backward = backward
            self.withdraw()
            # A callback that a callback queues runs last, and so after the round has ended.
            hooks.after_backward(lambda: hooks.after_backward(self._place))

    def note_gradient(self, parameter: torch.Tensor) -> None:
        self._used.add(parameter)

    @property
    def any_used(self) -> bool:
        """Whether backward has made a gradient on this rank since the last step or discarding."""
        return bool(self._used)

    def withdraw(self) -> None:
        """Takes them out, and tells the optimizer which gradients the script has discarded."""
        count, dropped = len(self._covered), self._uncover()
        optimizer = self._optimizer()
        # One that this rank has not used may be dropped or assigned alone. Its users object.
        if optimizer and dropped and (len(dropped) == count or not self._used.isdisjoint(dropped)):
            optimizer._discard_gradients(dropped)

    def forget(self) -> None:
        """The reduced gradients are gone."""
        self._uncover()
        self._used.clear()

    @contextlib.contextmanager
    def withdrawn(self) -> Iterator[None]:
        self.withdraw()
        try:
            yield
        finally:
            self._place()

    def _place(self) -> None:
        optimizer = self._optimizer()
        if optimizer is None or not optimizer._took_gradients or self._covered:
            return
        for parameter in optimizer.parameters():
            if parameter.requires_grad:
                self._covered[parameter] = parameter.grad
                parameter.grad = self._stand_in(parameter)

    def _stand_in(self, parameter: torch.Tensor) -> ShardedGradient:
        made = self._made.get(parameter)
        if made is None or not _fits(made, parameter):
            dtype = gradient_dtype(parameter)
            made = ShardedGradient.like(parameter, types.SimpleNamespace(), dtype)
            self._made[parameter] = made
        made._shared.zeroed = False
        return made

    def _uncover(self) -> list[torch.Tensor]:
        """Returns the parameters whose stand-ins were dropped, replaced or zeroed."""
        covered, self._covered = self._covered, {}
        optimizer, dropped = self._optimizer(), []
        for parameter, own in covered.items():
            found = parameter.grad
            if not isinstance(found, ShardedGradient):
                # A view of the buffer holds only what is yet to be added, so it replaces nothing.
                if not (optimizer and optimizer._shows_its_view(parameter)):
                    dropped.append(parameter)
                continue
            parameter.grad = own if own is not None and _fits(own, parameter) else None
            if found._shared.zeroed:
                dropped.append(parameter)
                if own is not None:
                    own.detach().zero_()
        return dropped


def _fits(gradient: torch.Tensor, parameter: torch.Tensor) -> bool:
    """False once the script has converted or moved the parameter."""
    form = parameter.shape, gradient_dtype(parameter), parameter.device
    return (gradient.shape, gradient.dtype, gradient.device) == form
