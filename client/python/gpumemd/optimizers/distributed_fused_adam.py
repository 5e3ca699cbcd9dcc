"""Adam with its state and gradients divided among the ranks (ZeRO-2)."""

import collections
import contextlib
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gpumemd import _launched, _torch
from gpumemd._collectives import interleaving
from gpumemd._slices import SliceTensors, StateSlice
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers._overlap import separate_gradients
from gpumemd.optimizers._state import checked_mask, mask_bytes, to_saved
from gpumemd.optimizers._zero import abi, checkpoint, guards, hooks, slices
from gpumemd.optimizers._zero.buffers import Buffers
from gpumemd.optimizers._zero.layout import Layout
from gpumemd.optimizers._zero.ranks import Grid
from gpumemd.optimizers._zero.shards import (
    Members,
    Placement,
    Shards,
    plan_slices,
    warn_of_separate_weights,
)
from gpumemd.optimizers._zero.stand_ins import StandIns
from gpumemd.optimizers._zero.step import Scaling, zero_dropped
from gpumemd.optimizers.base import Group, NativeOptimizer, Options, loss_of
from gpumemd.optimizers.rules import moment_options, take_decay_kind, with_decay_kind
from gpumemd.pool import Pool

_Parameters = torch.Tensor | Iterable[torch.Tensor]


class DistributedFusedAdam(NativeOptimizer):
    """FusedAdam, where each rank keeps and updates a shard. It takes the place of DDP.

    Backward reduce-scatters the gradients, so `grad` has no values; clip and unscale with this
    class's methods. All ranks must make the same calls. A group is a torch process group or a
    gpumemd Communicator. docs/zero.md describes the options, which are Apex's.
    """

    _custom_amp_unscale_grads = True
    _settings = ("max_grad_norm", "adam_w_mode")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: Any = None,
        process_group: Any = None,
        distributed_process_group: Any = None,
        redundant_process_group: Any = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
        *,
        max_grad_norm: float | None = None,
        compact: bool = False,
        maximize: bool = False,
    ) -> None:
        if compact and dtype != torch.float32:
            raise InvalidArgumentError("compact state has a dtype of its own; leave dtype out")
        state_dtype = torch.int8 if compact else dtype
        self._usual = _placement(state_dtype, grad_sync_dtype or dtype, param_sync_dtype or dtype)
        if not 0 < bucket_cap_mb < 2**40 or not 0 < pipeline_size < 2**31:
            raise InvalidArgumentError("make bucket_cap_mb and pipeline_size numbers above 0")
        if store_param_remainders and (store_params or dtype != torch.float32):
            raise InvalidArgumentError(
                "store_param_remainders needs store_params=False and dtype=torch.float32"
            )
        if with_scaled_states and dtype == torch.float32:
            raise InvalidArgumentError("with_scaled_states needs a dtype of 16 bits")
        self.dtype, self.grad_sync_dtype, self.param_sync_dtype, _ = self._usual
        self.adam_w_mode = adam_w_mode
        self.overlap_grad_sync = overlap_grad_sync
        self.greedy_grad_copy = True
        self._nccl_ub = nccl_ub
        masters = abi.MASTER_COPY if store_params else abi.NO_MASTERS
        self._sharding = abi.Options(
            bucket_bytes=math.ceil(bucket_cap_mb * 2**20),
            pipeline_size=pipeline_size,
            average_gradients=bool(average_grad_sync),
            contiguous_gradients=bool(contiguous_grad_buffer),
            contiguous_parameters=bool(contiguous_param_buffer),
            overlap_parameter_sync=bool(overlap_param_sync),
            masters=abi.MASTER_REMAINDERS if store_param_remainders else masters,
            scaled_states=bool(with_scaled_states),
        )

        self._shards: Shards | None = None  # Made at first need, when the order is best known.
        self._grid: Grid | None = None
        self._listed: tuple[dict[str, Any], list[StateSlice]] | None = None  # By _list_slices.
        self._placements: dict[torch.Tensor, Placement] = {}  # By init_params, in its order.
        self._arrivals: dict[torch.Tensor, None] = {}  # In the order of their first gradients.
        self._frozen: list[torch.Tensor] = []
        self._parked: dict[torch.Tensor, dict[str, Any]] = {}  # State that is in no shard yet.
        self._masks: dict[torch.Tensor, torch.Tensor] = {}
        self._closes_bucket = False
        self._took_gradients = False
        self._discarded: set[torch.Tensor] = set()  # By the script, of those that it took.
        self._stand_ins = StandIns(self)
        self._in_backward = False
        self._was_interrupted = False  # This backward pass, by _complete_round_early.
        self._owes_round = False  # After no_sync, whichever ranks made gradients in it.
        self._lent_views = False
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        self._check_group({"amsgrad": amsgrad})
        super().__init__(
            params,
            defaults,
            max_grad_norm=max_grad_norm,
            compact=compact,
            maximize=maximize,
            capturable=capturable,
        )

        self.device = next((p.device for p in self.parameters()), torch.device("cpu"))
        wanted = self.device if device is None else torch.device(device)
        if wanted.type != self.device.type or wanted.index not in (None, self.device.index):
            raise InvalidArgumentError(
                f"the parameters are on {self.device}; move them to {wanted}"
            )
        self._scaling = Scaling(self.device)
        _launched.require_group(process_group, "DistributedFusedAdam")
        self._grid = grid = Grid(
            process_group, distributed_process_group, redundant_process_group, self.device
        )
        self._sharding.replicas = grid.replicas and grid.replicas._as_parameter_
        self.process_group = process_group
        self.distributed_process_group = grid.groups[0]
        self.redundant_process_group = redundant_process_group
        self.distributed_rank, self.distributed_size = grid.shards.rank, grid.shards.size
        self.process_group_size, self.redundant_size = grid.everyone.size, grid.replica_count
        self._adopt_parameters(list(self.parameters()))

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a sharded optimizer cannot be copied or pickled; use its state_dict()")

    @property
    def state(self) -> Any:
        """The keys of each parameter's state. The values are None, since no rank has them whole.

        torch.distributed.checkpoint loads the keys that it finds here. If there are none, it
        takes a step to make them.
        """
        if saving := vars(self)["state"]:  # Filled only during state_dict().
            return saving
        keys = collections.defaultdict(dict, self._shards.state_keys if self._shards else {})
        keys.update((p, dict.fromkeys(state)) for p, state in self._parked.items())
        for p in self._masks if keys else ():
            keys[p] = keys[p] | {"mask": None}
        return keys

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state

    def parameters(self) -> Iterator[torch.Tensor]:
        return (p for group in self.param_groups for p in group["params"])

    def parameter(self, param_group_id: int, param_id: int) -> torch.Tensor:
        parameter: torch.Tensor = self.param_groups[param_group_id]["params"][param_id]
        return parameter

    def _last_report(self) -> torch.Tensor:
        return self._scaling.report

    @property
    def pool(self) -> Pool | None:
        """With `nccl_ub`, the pool of the buffers that collectives use, once they exist."""
        return None if self._shards is None else self._shards.buffers.pool

    def buffer_bytes(self) -> dict[str, int]:
        """The size on this rank of each of "state", "masks", "weights" and "exchange"."""
        return self._sharded().buffer_bytes()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Once training has begun this shards everything anew, so call it between steps."""
        self._require_reshardable("add_param_group")
        super().add_param_group(param_group)
        self._listed = None
        self._unshard()

    def init_params(
        self,
        params: _Parameters | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Gives parameters the next places in the buckets, and perhaps dtypes of their own.

        It ignores those that have a place. Without `params`, it allocates the shards now.
        """
        chosen = (dtype, grad_sync_dtype, param_sync_dtype)
        placement = _placement(*(a or b for a, b in zip(chosen, self._usual, strict=False)))
        for p in self._likely_order() if params is None else self._own(params):
            if self._shards and p in self._shards.index:
                held = self._shards.placement(p)
                if params is not None and any(
                    a not in (None, b) for a, b in zip(chosen, held, strict=False)
                ):
                    raise Error("that parameter is sharded already; choose its dtypes earlier")
            elif p not in self._placements:
                self._placements[p] = placement._replace(starts_bucket=self._closes_bucket)
                self._closes_bucket, self._listed = False, None
        self._notice_thawed()
        if params is None:
            self._sharded()

    def init_params_bucket(self, params: _Parameters, **dtypes: torch.dtype | None) -> None:
        """As `init_params`, in buckets that hold no other parameter."""
        self._closes_bucket = True
        self.init_params(params, **dtypes)
        self._closes_bucket, self._listed = True, None

    def init_param_buffer(self) -> None:
        """Makes the parameters views of one buffer now."""
        if not self._sharding.contiguous_parameters:
            self._require_reshardable("init_param_buffer")
            self._unshard()
            self._sharding.contiguous_parameters = True
        self._sharded()

    def grad_buffer_view(self, param: torch.Tensor) -> torch.Tensor:
        """The parameter's part of the gradient buffer, to add to or to set as its `grad`."""
        shards = self._sharded()
        if param not in shards.index:
            raise InvalidArgumentError("this optimizer does not train that tensor")
        view = shards.gradient_view(param)
        self._lent_views = True
        return view

    @contextlib.contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Backward only accumulates: in `grad`, or if greedy in the contiguous buffer, if any."""
        before = self.overlap_grad_sync, self.greedy_grad_copy
        self.overlap_grad_sync, self.greedy_grad_copy = False, greedy_grad_copy
        self._owes_round = True
        try:
            yield
        finally:
            self.overlap_grad_sync, self.greedy_grad_copy = before

    def zero_grad(self, set_to_none: bool = True) -> None:
        """With a contiguous buffer, False makes each `grad` its view, where their dtypes agree."""
        self._forget_gradients()
        self._notice_thawed()
        attaches = not set_to_none and bool(self._sharding.contiguous_gradients)
        shards = self._sharded() if attaches else self._shards
        if shards is not None:
            shards.zero_gradients()
        for p in self.parameters():
            if shards is not None and p in shards.index and shards.keeps_view(p, attaches):
                continue
            if (gradient := p.grad) is not None:
                p.grad = None if set_to_none else gradient.detach().zero_()

    def grad_sync(self) -> None:
        """Reduces the gradients that backward has not."""
        with self._stand_ins.withdrawn():
            self._collect(always=bool(self._sharding.contiguous_gradients))

    def param_sync(self) -> None:
        """Makes the current stream wait for all the parameters that are being gathered."""
        if self._shards is not None:
            self._shards.wait_for_parameters()

    def grad_norm(
        self, parameters: _Parameters | None = None, norm_type: float = 2.0, force: bool = False
    ) -> torch.Tensor:
        """The norm of the reduced gradients, as unscaled and clipped so far. It is never cached."""
        return self._squared_norm(parameters, norm_type).sqrt().float()

    def clip_grad_norm(
        self, max_norm: float, parameters: _Parameters | None = None, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Returns the norm of `parameters`. The next step scales every gradient to clip that."""
        if not max_norm > 0:
            raise InvalidArgumentError(f"max_norm is {max_norm}; it must be above 0")
        squared = self._squared_norm(parameters, norm_type)
        norm = squared.sqrt()
        self._scaling.squared_norm = squared if parameters is None else None
        lenders = (p for p in self.parameters() if p.grad is not None)
        lender = next(lenders, None) if self._lends() else None
        self._scaling.clip(((norm + 1e-6) / max_norm).clamp(min=1), lender)
        return norm.float()

    def unscale_grads(
        self, *args: Any, inv_scale: torch.Tensor | None = None, grad_scaler: Any = None
    ) -> dict[torch.device, torch.Tensor]:
        """The next step multiplies the gradients by `inv_scale`, or undoes `grad_scaler`'s scale.

        That step looks for overflow, so the flag returned here is 0.
        """
        with self._stand_ins.withdrawn():
            self._scaling.unscale(self, args[0] if args else inv_scale, grad_scaler)
        return {self.device: torch.zeros(1, dtype=torch.float32, device=self.device)}

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scaler: Any = None) -> Any:
        loss = loss_of(closure)
        self._stand_ins.withdraw()
        if grad_scaler is not None and grad_scaler.is_enabled():
            self._scaling.take_over(self, grad_scaler, self._took_gradients)
        shards, _held = self._collect()
        step_input = self._scaling.for_step(self)
        try:
            shards.step(step_input)
        except InvalidArgumentError:
            if not (self._lends() and separate_gradients(self.parameters())):
                raise
            _held = shards.lend_gradients()
            shards.step(step_input)
        if (scale := self._scaling.loss_scale) is not None:
            shards.unscale_lent(self._scaling.report, scale)
        self._scaling.reset()
        self._stand_ins.forget()
        self._took_gradients = False
        return loss

    def set_masks(self, masks: Mapping[torch.Tensor, torch.Tensor | None]) -> None:
        """As FusedAdam's. Every rank gives the same whole masks."""
        self._own(masks)
        given = {p: None if mask is None else checked_mask(p, mask) for p, mask in masks.items()}
        sharded = {} if self._shards is None else self._shards.index
        for p, mask in given.items():
            # New bits for a sharded mask that is in force go where the old ones were.
            if p not in sharded or (mask is None) == (p in self._masks):
                self._listed = None
            if mask is None:
                self._masks.pop(p, None)
                continue
            self._masks[p] = mask.to("cpu", copy=True)
            if p not in sharded:
                zero_dropped(p, mask)
        if self._shards is not None:
            self._shards.set_masks({p: self._masks.get(p) for p in given if p in sharded})

    def edit_state(
        self, parameter: torch.Tensor, edit: Callable[[str, torch.Tensor], object]
    ) -> None:
        """Collective. Calls `edit(key, tensor)` to change each whole state array in place.

        The parameter stays as it is. After editing "master", change it in the same way.
        """
        self._own(parameter)
        self.param_sync()
        shards = self._shards if self._shards and parameter in self._shards.index else None
        state = shards.read_state(parameter, True) if shards else self._parked.get(parameter, {})
        for key in checkpoint.ARRAYS:
            if state.get(key) is not None:
                whole = state[key].to(self.device, torch.float32, copy=True)
                edit(key, whole)
                state[key] = whole.cpu()
        if shards:
            weights = parameter.detach().clone()
            shards.write_state(parameter, state)
            parameter.detach().copy_(weights)
        else:
            self._listed = None

    def state_dict(
        self,
        *,
        state_dict_format: int | None = None,
        gather_on_root: bool | None = None,
        float32: bool = True,
    ) -> Any:
        """Collective. The whole state, on the CPU, in the form of torch.optim.AdamW's.

        With `gather_on_root`, only the first rank keeps it, and the others get None. It is always
        in float32, so `float32` changes nothing.
        """
        if state_dict_format not in (None, 2):
            raise InvalidArgumentError("only state_dict_format 2, whole tensors, is written")
        keep = not gather_on_root or self._ranks().everyone.rank == 0
        whole = {p: to_saved(state) for p, state in self._whole_state(keep).items()}
        for p in self.parameters():
            if state := whole.get(p, {}) | ({"mask": self._masks[p]} if p in self._masks else {}):
                vars(self)["state"][p] = state
        try:
            saved = with_decay_kind(self, super().state_dict())
        finally:
            vars(self)["state"].clear()
        numbers = {p: i for i, p in enumerate(self.parameters())}
        order = self._arrivals if self._shards is None else self._shards.parameters
        checkpoint.add_order(saved, [numbers[p] for p in order])
        return saved if keep else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes, on every rank, the state of any number of ranks, FusedAdam or torch's AdamW."""
        states = checkpoint.saved_states(state_dict, self.param_groups)
        parameters = list(self.parameters())
        order = [parameters[i] for i in checkpoint.saved_order(state_dict, len(parameters))]
        groups = [self._loaded_group(group) for group in state_dict["param_groups"]]
        for group in groups:
            take_decay_kind(self, group)
            group.pop("step", None)
        masks = {p: state.pop("mask") for p, state in states.items() if "mask" in state}
        for p, mask in masks.items():
            checked_mask(p, mask)
        super().load_state_dict({"state": {}, "param_groups": groups})

        self._arrivals = dict.fromkeys(order) | self._arrivals
        self._parked = {}
        shards = self._sharded()
        for p in shards.parameters:
            shards.write_state(p, states.pop(p, {}))
        self._parked, self._listed = states, None
        if masks or self._masks:
            self.set_masks(dict.fromkeys(self._masks) | masks)

    def _list_slices(self) -> tuple[dict[str, Any], list[StateSlice]]:
        """Returns the layout, as plain data, and all the state that this rank keeps.

        State that is in no shard comes last, on the CPU, as slices of whole parameters. The two
        objects stay the same until either would differ. This is not collective, and shards nothing.

        The current stream then waits for the side stream, and until the next step the optimizer
        holds no alias of a parameter's memory. With `contiguous_param_buffer`, though, sharding
        itself gives the parameters other memory.
        """
        if self._shards is not None:
            self._shards.wait_for_parameters()
            # A write to the weights that the masters have yet to follow is state too.
            self._shards.follow_weights()
        if self._listed is None:
            layout = self._layout()
            listed = [] if self._shards is None else self._shards.list_slices()
            for p, key in layout.unsharded_arrays():
                if key == "mask":
                    tensor = self._masks[p]
                else:
                    tensor = slices.flattened(p, key, self._parked[p][key])
                listed.append(StateSlice(p, key, 0, p.numel(), tensor, None))
            self._keep_listed(layout.encode(list(self.parameters())), listed)
        assert self._listed is not None
        return self._listed

    def _move_slices(self, tensors: Sequence[SliceTensors]) -> None:
        """Uses these copies of the listed slices from now on, and frees its own state buffer.

        The parameters may have been given other memory too, with `p.data = ...`. Not collective.
        """
        if self._listed is None:
            raise Error("the optimizer's slices have changed; list and copy them again")
        layout, listed = self._listed
        sharded = sum(map(self._is_sharded, listed))
        moved = slices.with_tensors(listed, tensors, sharded, self.device)
        if self._shards is not None:
            self._shards.move(moved[:sharded])
        self._keep_listed(layout, moved)

    def _plan_slices(self, layout: Mapping[str, Any]) -> list[StateSlice]:
        """The slices that this rank would have with that layout, with meta tensors."""
        wanted = Layout.decode(layout, list(self.parameters()))
        planned = []
        if wanted.members is not None:
            masked = set(wanted.masked)
            every = plan_slices(self._grouped(wanted.members), self._ranks().shards, self._sharding)
            planned = [each for each in every if each.key != "mask" or each.parameter in masked]
        return planned + [slices.planned_whole(p, key) for p, key in wanted.unsharded_arrays()]

    def _load_slices(self, layout: Mapping[str, Any], tensors: Sequence[SliceTensors]) -> None:
        """Collective. Takes that layout, and as its state those tensors, with no copy.

        They are in the order of `_plan_slices`, and already filled, as the weights are. The
        parameters stay where they are. Gradients that have been reduced are dropped.
        """
        wanted = Layout.decode(layout, list(self.parameters()))
        planned = self._plan_slices(layout)
        sharded = len(planned) - len(wanted.unsharded_arrays())
        loaded = slices.with_tensors(planned, tensors, sharded, self.device)
        self.param_sync()
        self._forget_gradients()
        self._load_shards(wanted.members, loaded[:sharded])
        self._placements, self._closes_bucket = wanted.placements, wanted.closes_bucket
        self._arrivals = dict.fromkeys(wanted.arrivals)
        self._frozen = []
        self._watch(list(self.parameters()), frozen=set(wanted.frozen))
        self._parked = {}
        masked = [p for p in wanted.masked if p in (wanted.members or ())]
        self._masks = self._gathered_masks(masked, loaded[:sharded])
        self._keep_listed(dict(layout), loaded)

    def _layout_for(self, masked: Iterable[torch.Tensor]) -> dict[str, Any]:
        """Collective. The layout with every trainable parameter sharded now, and those masked."""
        self._notice_thawed()
        members = self._members() if self._shards is None else self._shards.members
        chosen = set(masked)
        layout = self._layout()._replace(
            members={p: placement for p, (_, placement) in members.items()},
            masked=[p for p in self.parameters() if p in chosen and p in members],
            parked={},
        )
        return layout.encode(list(self.parameters()))

    def _gather_weights(self) -> None:
        """Collective. Sends each rank's ranges of the weights to all ranks, as a step does."""
        self._sharded().gather_weights()

    def _layout(self) -> Layout:
        members = None
        if self._shards is not None:
            members = {p: placement for p, (_, placement) in self._shards.members.items()}
        return Layout(
            members=members,
            placements=self._placements,
            # Ranks may differ in these, and only the first rank's matter, until sharding.
            arrivals=list(self._arrivals) if members is None else [],
            closes_bucket=self._closes_bucket,
            frozen=self._frozen,
            masked=[p for p in self.parameters() if p in self._masks],
            parked={
                p: [key for key in slices.PARKED_KEYS if self._parked[p].get(key) is not None]
                for p in self.parameters()
                if p in self._parked
            },
        )

    def _is_sharded(self, each: StateSlice) -> bool:
        return self._shards is not None and each.parameter in self._shards.index

    def _keep_listed(self, layout: dict[str, Any], listed: list[StateSlice]) -> None:
        """Makes the slices that are in no shard the parked state itself, and remembers the list."""
        for each in listed:
            if self._is_sharded(each):
                continue
            if each.key == "mask":
                self._masks[each.parameter] = each.tensor
            else:
                self._parked.setdefault(each.parameter, {})[each.key] = slices.unflattened(each)
        self._listed = layout, listed

    def _load_shards(
        self, placements: Mapping[torch.Tensor, Placement] | None, state: list[StateSlice]
    ) -> None:
        members = None if placements is None else self._grouped(placements)
        if (shards := self._shards) is not None:
            shards.zero_gradients()
            # With the same buckets, the buffers stay, and with them any views of the gradients.
            if members is not None and _same_order(members, shards.members):
                shards.move(state, loaded=True)
                return
            self._require_reshardable("loading another sharding")
            shards.detach_views()
        self._shards = shards = None
        if members is not None:
            self._shards = self._new_shards(members, state)

    def _gathered_masks(
        self, masked: list[torch.Tensor], state: list[StateSlice]
    ) -> dict[torch.Tensor, torch.Tensor]:
        """Collective. The whole masks, on the CPU, from each rank's parts."""
        if not masked:
            return {}
        sizes = [mask_bytes(p) for p in masked]
        flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=self.device)
        whole = dict(zip(masked, torch.split(flat, sizes), strict=True))
        for each in state:
            if each.key == "mask":
                whole[each.parameter][each.start // 8 :][: len(each.tensor)] = each.tensor
        self._ranks().largest(flat)
        return {p: mask.to("cpu", copy=True) for p, mask in whole.items()}

    def _ranks(self) -> Grid:
        assert self._grid is not None
        return self._grid

    def _lends(self) -> bool:
        """Whether the step reads each `grad` where it lies, as FusedAdam does."""
        return self.process_group_size == 1 and not self._sharding.contiguous_gradients

    def _hides_gradients(self) -> bool:
        """Whether the step will use other values than those in `grad`."""
        return not self._lends() or self._scaling.is_pending

    def _takes_gradients_in_backward(self) -> bool:
        """Whether its hooks now empty each `grad` as soon as autograd has filled it."""
        reduces = self.overlap_grad_sync and self.process_group_size > 1
        return reduces or (self.greedy_grad_copy and bool(self._sharding.contiguous_gradients))

    def _shows_its_view(self, parameter: torch.Tensor) -> bool:
        """Whether its `grad` is what grad_buffer_view gives."""
        shards = self._shards if self._lent_views else None
        return bool(shards and parameter in shards.index and shards.keeps_view(parameter, False))

    def _forget_gradients(self) -> None:
        self._took_gradients = self._in_backward = self._owes_round = False
        self._was_interrupted = False
        self._discarded.clear()
        self._stand_ins.forget()
        self._scaling.reset()

    def _discard_gradients(self, parameters: list[torch.Tensor]) -> None:
        """For Module.zero_grad and `grad = None`. Reduced gradients go once all are discarded."""
        if not (self._took_gradients or self._scaling.is_pending):
            return
        self._discarded.update(p for p in parameters if p.requires_grad)
        if self._discarded.issuperset(p for p in self.parameters() if p.requires_grad):
            self._forget_gradients()
            if self._shards is not None:
                self._shards.zero_gradients()

    def _require_none_discarded(self) -> None:
        if self._discarded and self._took_gradients:
            raise Error(
                "a module's zero_grad(), or an assignment to `grad`, covered only some of the "
                "gradients that this optimizer has reduced, and it can discard only all of them; "
                "call the optimizer's zero_grad(), or give those parameters their own optimizer"
            )
        self._discarded.clear()

    def _unscales_in_place(self) -> bool:
        gradients = (p.grad for p in self.parameters() if p.grad is not None)
        return (
            self._lends()
            and self._scaling.squared_norm is None
            and all(gradient.dtype != torch.float16 for gradient in gradients)
        )

    def _squared_norm(self, parameters: _Parameters | None, norm_type: float) -> torch.Tensor:
        if norm_type != 2:
            raise InvalidArgumentError(f"norm_type is {norm_type}; sharded gradients have only 2")
        only = None if parameters is None else self._own(parameters)
        with self._stand_ins.withdrawn():
            shards, _held = self._collect()
            return shards.squared_norm(self._scaling.for_norm(), only)

    def _own(self, parameters: _Parameters) -> list[torch.Tensor]:
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not set(given) <= set(self.parameters()):
            raise InvalidArgumentError("one of those tensors is not a parameter of this optimizer")
        return given

    def _options(self, group: Group) -> Options:
        return moment_options(group, decoupled_decay=self.adam_w_mode)

    def _adopt(self, group: Group) -> None:
        # The constructor adopts its groups together, once the ranks are known.
        if self._grid is not None:
            self._adopt_parameters(group["params"])

    def _adopt_parameters(self, parameters: list[torch.Tensor]) -> None:
        for p in parameters:
            _torch.require_plain(p, "a parameter")
            if p.dtype not in _torch.FLOATS or p.device != self.device or not _torch.is_dense(p):
                raise InvalidArgumentError(
                    f"a parameter is {p.dtype} on {p.device} with strides {p.stride()}; make them "
                    f"all float32, float16 or bfloat16, on {self.device}, with no gaps"
                )
        if len(set(parameters)) < len(parameters):
            raise InvalidArgumentError("a parameter is given twice; give each once")
        described = repr([(p.shape, p.stride(), p.dtype, p.requires_grad) for p in parameters])
        self._ranks().require_same(zlib.crc32(described.encode()), "their parameters")
        self._ranks().broadcast(parameters)
        guards.claim(parameters, self)
        self._ranks().enrol(self)
        self._watch(parameters)

    def _watch(
        self, parameters: list[torch.Tensor], frozen: set[torch.Tensor] | None = None
    ) -> None:
        """Hooks those that are not frozen: by default, those that require a gradient."""
        for p in parameters:
            trained = p.requires_grad if frozen is None else p not in frozen
            watcher = self._on_gradient if trained and not self._lends() else None
            hooks.watch(p, self._stand_ins.before_gradient, watcher)
            if not trained:
                self._frozen.append(p)
        self._listed = None

    def _notice_thawed(self) -> None:
        if any(p.requires_grad for p in self._frozen):
            self._require_reshardable("thawing a parameter")
            frozen, self._frozen = self._frozen, []
            self._watch(frozen)
            self._unshard()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        shards = self._shards
        self._stand_ins.note_gradient(parameter)
        self._require_none_discarded()
        self._scaling.require_unclipped()
        self._scaling.squared_norm = None
        reduces = self.overlap_grad_sync and self.process_group_size > 1
        if reduces:
            self._enter_backward()
        if shards is None:
            self._arrivals.setdefault(parameter)
            self._listed = None
        elif parameter not in shards.index:
            return
        elif reduces:
            if self._ranks().may_overlap(self, shards.parameters):
                shards.reduce_gradients([shards.index[parameter]])
        elif self.greedy_grad_copy and self._sharding.contiguous_gradients:
            shards.accumulate_gradients([shards.index[parameter]])
            self._took_gradients = True
        elif self._sharding.contiguous_gradients:
            shards.accumulate_gradients([])  # Its `grad` may be a view of the buffer.

    def _enter_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            hooks.after_backward(self._end_rounds)

    def _complete_round_early(self) -> None:
        """Before a collective of the script's. The gradients that follow get a second round."""
        shards, grid = self._shards, self._ranks()
        if shards and self.overlap_grad_sync and grid.any_may_overlap(self, shards.parameters):
            self._stand_ins.before_gradient()
            self._enter_backward()
            self._was_interrupted = True
            with interleaving.fenced():
                shards.reduce_gradients([])
                shards.finish_gradients()

    def _end_rounds(self) -> None:
        """Ranks may have reached the group's optimizers in different orders."""
        for optimizer in self._ranks().optimizers():
            optimizer._end_backward()

    def _end_backward(self) -> None:
        if self._in_backward:
            self._in_backward = self._owes_round = False
            shards = self._sharded()
            leftovers = shards.leftovers()
            shards.reduce_gradients(leftovers)
            shards.finish_gradients()
            interrupted, self._was_interrupted = self._was_interrupted, False
            if interrupted and not self._any_rank_has_gradients(bool(leftovers)):
                shards.zero_gradients()  # The pass was another model's.
            else:
                self._took_gradients = True

    def _any_rank_has_gradients(self, has_leftovers: bool) -> bool:
        """Collective, and waits for the GPU. It is True wherever that cannot be ruled out."""
        if _torch.is_capturing(self.device):
            return True
        own = has_leftovers or self._took_gradients or self._lent_views or self._stand_ins.any_used
        return bool(self._ranks().largest(torch.tensor([int(own)], device=self.device)))

    def _collect(self, always: bool = False) -> tuple[Shards, object]:
        """Hands over every gradient. Keep the second result until their use has been queued."""
        if self._shards is not None and any(
            p.requires_grad and p.grad is not None for p in self._frozen
        ):
            raise Error(
                "a parameter that was frozen has a gradient but no shard; call the optimizer's "
                "zero_grad() after setting requires_grad, before backward"
            )
        self._require_none_discarded()
        shards = self._sharded()
        if self._lends():
            self._scaling.require_same_gradients()
            return shards, shards.lend_gradients()
        self._end_backward()
        if (leftovers := shards.leftovers()) or always or self._owes_round:
            self._scaling.squared_norm = None
            shards.reduce_gradients(leftovers)
        shards.finish_gradients()
        self._took_gradients, self._owes_round = True, False
        return shards, None

    def _likely_order(self) -> list[torch.Tensor]:
        """The order of backward so far; for the rest, the groups merged from their ends."""
        positions = {
            p: (i + 1) / len(group["params"])
            for group in self.param_groups
            for i, p in enumerate(group["params"])
        }
        order = list(self._arrivals | dict.fromkeys(sorted(positions, key=lambda p: -positions[p])))
        parameters, numbers = list(positions), {p: i for i, p in enumerate(positions)}
        return [parameters[i] for i in self._ranks().first_ranks([numbers[p] for p in order])]

    def _sharded(self) -> Shards:
        return self._shards or self._shard(self._members())

    def _members(self) -> Members:
        """Collective. Settles the order of the buckets."""
        self._notice_thawed()
        frozen = set(self._frozen)
        placements = dict(self._placements)
        for p in self._likely_order():
            closes = self._closes_bucket and len(placements) == len(self._placements)
            placements.setdefault(p, self._usual._replace(starts_bucket=closes))
        return self._grouped({p: placements[p] for p in placements if p not in frozen})

    def _grouped(self, placements: Mapping[torch.Tensor, Placement]) -> Members:
        groups = self._group_numbers()
        return {p: (groups[p], placement) for p, placement in placements.items()}

    def _new_shards(self, members: Members, state: list[StateSlice] | None = None) -> Shards:
        grid, options = self._ranks(), abi.Options.from_buffer_copy(self._sharding)
        if state is not None and options.contiguous_parameters:
            options.contiguous_parameters = False
            warn_of_separate_weights()
        buffers = Buffers(self.device, pooled=self._nccl_ub)
        shards = Shards(members, grid.shards, options, buffers, self.device, state)
        buffers.register(grid.groups if grid.everyone.size > 1 else [])
        return shards

    def _shard(self, members: Members) -> Shards:
        shards = self._new_shards(members)
        for p in [p for p in self._parked if p in members]:
            shards.write_state(p, self._parked.pop(p))
        # Copies, since the memory of a slice is not the optimizer's once it is no longer listed.
        if masks := {p: mask.clone() for p, mask in self._masks.items() if p in members}:
            self._masks |= masks
            shards.set_masks(masks)
        self._shards, self._listed = shards, None
        return shards

    def _whole_state(self, keep: bool = True) -> dict[torch.Tensor, dict[str, Any]]:
        if self._shards is None:
            return dict(self._parked)
        self.param_sync()
        return self._parked | {p: self._shards.read_state(p, keep) for p in self._shards.parameters}

    def _require_reshardable(self, change: str) -> None:
        if self._lent_views:
            raise Error(
                f"{change} would move the buffer behind grad_buffer_view; do it before taking "
                "views, or load this optimizer's state into a new one"
            )
        if self._took_gradients:
            raise Error(f"{change} would drop the reduced gradients; step or zero_grad() first")

    def _unshard(self) -> None:
        """Parks the state on the CPU, until the next need makes new shards."""
        if self._shards is None:
            return
        self._parked = self._whole_state()
        self._arrivals = dict.fromkeys(self._shards.parameters)
        self._shards.detach_views()
        self._shards = self._listed = None


def _same_order(a: Members, b: Members) -> bool:
    return [(id(p), place) for p, place in a.items()] == [(id(p), place) for p, place in b.items()]


def _placement(*dtypes: Any) -> Placement:
    for name, dtype in zip(Placement._fields, dtypes, strict=False):
        if dtype not in _torch.FLOATS and (name, dtype) != ("dtype", torch.int8):
            raise InvalidArgumentError(f"{name} is {dtype}; use float32, float16 or bfloat16")
    return Placement(*dtypes)
