"""What a script keeps besides its weights comes back in the objects that the script refers to."""

import collections
import copy
import dataclasses
import functools
import random
import weakref

import loops
import numpy
import pytest
import torch
from loops import Script, bits_of
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler, swa_utils

import gpumemd
from gpumemd._resume import collector

pytestmark = pytest.mark.usefixtures("daemon")

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def net(device, *middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 4)).to(device)


def backward(model, device):
    model(torch.randn(6, 8, device=device)).square().mean().backward()


def constant(device, *shape):
    """The same values in each process, as a data set has."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(7)).to(device)


class Probed(Script):
    """Only `probe` shows what is in `extra`, since some of that has no equality."""

    def outcome(self):
        return Script(self.model, self.optimizer, self.body, {}, self.probe).outcome()


def usual(device, after=None, extra=None, probe=tuple, model=None, make=torch.optim.AdamW):
    model = net(device) if model is None else model
    optimizer = make(model.parameters(), lr=0.05)

    def body(step):
        optimizer.zero_grad()
        backward(model, device)
        optimizer.step()
        if after:
            after(step)

    return Probed(model, optimizer, body, extra or {}, probe)


@case
def hidden_state_that_is_reset_to_a_constant(device):
    model, start = nn.GRU(4, 4).to(device), constant(device, 1, 2, 4)
    optimizer, state = torch.optim.Adam(model.parameters()), {"h": start}

    def body(step):
        optimizer.zero_grad()
        y, h = model(torch.randn(3, 2, 4, device=device), state["h"] if step % 5 else start)
        y.sum().backward()
        optimizer.step()
        state["h"] = start if step == 3 else h.detach()

    return Script(model, optimizer, body, {"state": state}, lambda: start)


@case
def row_of_a_data_set(device):
    data = constant(device, 5, 8)
    state = {"last": data[0]}
    extra, probe = {"state": state}, lambda: [data, state]
    return usual(device, lambda step: state.update(last=data[(step + 1) % 5]), extra, probe)


@case
def buffer_that_starts_as_a_constant(device):
    model, start = net(device), constant(device, 4)
    model.register_buffer("memory", start)

    def after(step):
        model.memory = (model.memory if step % 5 else start) + model[2].bias.detach()

    return usual(device, after, probe=lambda: start, model=model)


@case
def anchor_that_keeps_the_first_weights(device):
    model = net(device)
    for parameter in model.parameters():
        parameter.data = constant(device, *parameter.shape)
    anchors = [parameter.data for parameter in model.parameters()]

    def body(_):
        model.zero_grad()
        backward(model, device)
        for p, anchor in zip(model.parameters(), anchors, strict=True):
            p.data = p.data - 0.1 * (p.grad + p.data - anchor)

    return Script(model, None, body, probe=lambda: anchors)


@case
def one_constant_in_two_places(device):
    start = constant(device, 2)
    first = [start]
    state = {"a": start, "b": start, "c": first, "d": first}

    def after(_):
        state.update(a=state["a"] + 1, b=state["b"] + 2)
        state.update(c=[state["c"][0] + 3], d=[state["d"][0] + 4])

    return usual(device, after, {"state": state}, lambda: [state, start, first])


@case
def tensors_that_trade_places(device):
    a, b = torch.zeros(3, device=device), torch.ones(3, device=device)
    pair = [a, b]

    def after(step):
        pair.reverse()
        pair[0].add_(step)

    return usual(device, after, {"pair": pair}, lambda: [pair, a, b])


@case
def weights_that_come_back_to_an_alias(device):
    model = net(device)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    bias, kept = model[2].bias, constant(device, 4)
    nn.utils.vector_to_parameters(flat, model.parameters())

    def after(step):
        if step == 5:
            bias.data = kept.clone()
        if step == 6:
            bias.data = flat[-4:].copy_(bias.data)
        flat.mul_(0.9)

    return usual(device, after, probe=lambda: flat, model=model)


@case
def gradient_that_is_kept_as_state(device):
    model, state = net(device), {"sum": 0}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def body(_):
        optimizer.zero_grad(set_to_none=False)
        backward(model, device)
        state["sum"] = state["sum"] + state.setdefault("gradient", model[0].weight.grad)
        optimizer.step()

    return Script(model, optimizer, body, {"state": state})


@case
def schedulers_in_a_list(device):
    model = net(device)
    both = [torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters())]
    schedulers = [lr_scheduler.CosineAnnealingLR(each, 9) for each in both]

    def body(_):
        model.zero_grad()
        backward(model, device)
        for each in (*both, *schedulers):
            each.step()

    return Probed(model, both, body, {"schedulers": schedulers})


@case
def averages_in_a_dict(device):
    model = net(device)
    average = swa_utils.AveragedModel(model)
    state = {"averages": {"equal": average}, "sum": torch.zeros(4, device=device)}

    def after(_):
        state["averages"]["equal"].update_parameters(model)
        state["sum"] += average.module[2].bias.detach()

    return usual(
        device, after, {"state": state}, lambda: [average.state_dict(), state["sum"]], model
    )


@case
def generators_in_a_tuple(device):
    ours, python = torch.Generator().manual_seed(1), random.Random(2)
    drawn, numpys = [], numpy.random.default_rng(3)

    def after(_):
        drawn.append([torch.rand((), generator=ours).item(), python.random(), numpys.random()])

    return usual(device, after, {"all": (ours, python, numpys), "drawn": drawn}, lambda: drawn)


@dataclasses.dataclass
class Meter:
    total: float = 0


@case
def containers_inside_others(device):
    losses, seen, recent = [], set(), collections.deque(maxlen=3)
    observations, meter = numpy.zeros((loops.STEPS, 2)), Meter()
    state = {"log": {"losses": losses}, "replay": (observations, recent), "more": [seen, meter]}
    state["latest"] = losses

    def after(step):
        losses.append(torch.rand(()).item() if step < 4 else torch.rand(2, device=device))
        observations[step] = torch.rand(2).numpy()
        seen.add(step)
        recent.append(step)
        meter.total += step

    def probe():
        inside = state["log"], state["latest"], state["replay"][0].tolist(), state["more"]
        return losses, observations.tolist(), seen, recent, meter, inside

    return usual(device, after, {"state": state}, probe)


@case
def containers_that_the_job_replaces(device):
    zeros, empty, inner = numpy.zeros(2), [], []
    state = {"sum": zeros, "steps": empty, "outer": {"inner": inner}}

    def after(step):
        state.update(sum=state["sum"] + step, steps=[*state["steps"], step])
        state["outer"] = {**state["outer"], step: step}
        inner.append(step)

    def probe():
        return zeros.tolist(), empty, inner, state["sum"].tolist(), state["steps"], state["outer"]

    return usual(device, after, {"state": state}, probe)


def reordered(device, kind):
    cache = kind((key, torch.rand(2, device=device)) for key in range(5))

    def after(_):
        key = next(iter(cache))
        if kind is dict:
            cache[key] = cache.pop(key) + 1
        else:
            cache.move_to_end(key)

    return usual(device, after, {"cache": cache}, lambda: list(cache.items()))


for kind in (dict, collections.OrderedDict):
    CASES[f"reordered_{kind.__name__}"] = functools.partial(reordered, kind=kind)


class Noisy(torch.optim.SGD):
    """Has state in attributes that are no plain numbers."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.norms, self.gain = collections.deque(maxlen=3), 1.0
        self.generator = torch.Generator().manual_seed(3)

    def step(self):
        parameters = self.param_groups[0]["params"]
        self.norms.append(parameters[0].grad.norm().item())
        self.gain *= numpy.sqrt(1.1)
        for p in parameters:
            noise = torch.randn(p.shape, generator=self.generator).to(p.device)
            p.grad += noise * float(self.gain) * sum(self.norms)
        super().step()


@case
def optimizer_with_state_in_attributes(device):
    return usual(device, make=Noisy)


class Warmup(lr_scheduler.LRScheduler):
    """Its state_dict has the next scheduler itself, and so that one's optimizer."""

    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]

    def step(self):
        (self.then if self.last_epoch >= 2 else super()).step()


@case
def scheduler_that_holds_another(device):
    script = usual(device, lambda _: warmup.step())
    warmup = Warmup(script.optimizer, lr_scheduler.ExponentialLR(script.optimizer, 0.8))
    script.extra["warmup"] = warmup
    return script


@case
def torchscript(device):
    if not hasattr(torch.jit, "script"):
        pytest.skip("needs a PyTorch with TorchScript")
    script = usual(device, model=torch.jit.script(net(device, nn.BatchNorm1d(8))))
    # TorchScript optimizes a graph after its first runs, which changes the bits.
    script.body = torch.jit.optimized_execution(False)(script.body)
    return script


@case
def optimizers_that_need_no_keeping(device):
    """One has no state, and the other lasts for one iteration."""
    model = net(device)
    stateless, latest = torch.optim.SGD(model.parameters(), lr=0.05), []

    def after(_):
        latest[:] = [torch.optim.Adam(model.parameters())]
        for each in (stateless, *latest, *latest):
            each.step()

    return usual(device, after, model=model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", CASES)
def test_a_script_has_the_same_bits(name, device, tmp_path):
    # With no optimizer and no write in place, a step leaves the live copy whole.
    torn = "live" if name == "anchor_that_keeps_the_first_weights" else "host"
    with torch.serialization.safe_globals([Meter]):
        loops.check(CASES[name], device, tmp_path, torn)


def test_weights_that_move_to_shared_memory_are_still_committed():
    script = loops.build(usual, "cpu")
    with script.resume() as run:
        for step in range(4):
            script.body(step)
            if step == 1:
                script.model.share_memory()
            run.commit()
        assert all(parameter.is_shared() for parameter in script.model.parameters())
        expected = script.outcome()
    script = loops.build(usual, "cpu", seed=1)
    with script.resume() as run:
        assert (run.step, script.outcome()) == (4, expected)


def test_a_successor_that_lacks_a_nested_object_is_refused(device):
    script = loops.build(schedulers_in_a_list, device)
    with script.resume() as run:
        script.body(0)
        run.commit()
    script.extra["schedulers"].pop()
    with pytest.raises(gpumemd.Error, match=r"schedulers/1.*build it as it was"):
        script.resume()


def test_an_optimizer_that_resume_was_not_given_is_refused(device):
    script = loops.build(usual, device)
    other = torch.optim.SGD(script.model.parameters(), lr=0.1, momentum=0.9)
    twin = copy.deepcopy(script.model)
    unrelated = torch.optim.Adam(twin.parameters())
    with script.resume() as run:
        for model in (script.model, twin):
            backward(model, device)
        other.step()
        unrelated.step()
        run.commit()
        unrelated.step()
        before = bits_of(script.model.state_dict())
        with pytest.raises(gpumemd.Error, match=r"SGD that resume was not given.*'0.weight'"):
            other.step()
        assert bits_of(script.model.state_dict()) == before
    other.step()


def test_accumulating_across_a_commit_is_refused_in_a_middle_layer(device):
    model = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gpumemd.resume("job", model, optimizer) as run:
        backward(model[1], device)
        run.commit()
        backward(model[1], device)
        with pytest.raises(gpumemd.Error, match=r"'1.weight' was accumulated across a commit"):
            optimizer.step()


def test_accumulating_across_a_commit_is_refused_without_an_optimizer(device):
    model = net(device)
    with gpumemd.resume("job", model) as run:
        for _ in range(2):
            model.zero_grad(set_to_none=False)
            backward(model, device)
            run.commit()
        backward(model, device)
        model.zero_grad()
        with pytest.raises(gpumemd.Error, match=r"'0.weight' was accumulated across a commit"):
            run.commit()
            if device == "cuda":  # A commit does not wait for a busy GPU, so the next one raises.
                torch.cuda.synchronize()
                run.commit()


@pytest.mark.parametrize("name", ["mean", "new"])
def test_assigning_to_extra_itself_is_refused(device, name):
    script = loops.build(usual, device)
    script.extra["mean"] = torch.zeros(2)
    with script.resume() as run:
        script.extra[name] = torch.ones(2)
        with pytest.raises(gpumemd.Error, match=f"{name}.. was assigned after"):
            run.commit()


def prune_a_layer(script, _):
    prune.l1_unstructured(script.model[0], "weight", 0.5)


def replace_the_head(script, device):
    script.model[2] = nn.Linear(8, 6).to(device)
    script.optimizer.add_param_group({"params": script.model[2].parameters()})


def train_a_loose_parameter(script, device):
    script.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2, device=device))]})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (prune_a_layer, "weight 0.weight_orig was added"),
        (replace_the_head, "weight 2.weight was replaced"),
        (train_a_loose_parameter, "a parameter that is not in the model"),
    ],
)
def test_a_change_that_a_successor_cannot_follow_is_told_at_once(device, change, words, caplog):
    script = loops.build(usual, device)
    with script.resume() as run:
        script.body(0)
        run.commit()
        assert "will be refused" not in caplog.text
        change(script, device)
        for step in (1, 2):
            script.body(step)
            run.commit()
            assert caplog.text.count(words) == 1
    with pytest.raises(gpumemd.Error, match=r"weight_orig|the job trains"):
        loops.build(usual, device).resume()


def test_many_tensors_that_change_at_each_commit_get_one_warning(caplog):
    script, replay = loops.build(usual, "cpu"), [torch.zeros(1) for _ in range(500)]
    script.extra["replay"] = replay
    with script.resume() as run:
        for _ in range(7):
            run.commit()
        assert "extra['replay']" not in caplog.text
        for _ in range(7):
            replay.append(torch.ones(1))
            run.commit()
    assert caplog.text.count("extra['replay'] has 505 tensors") == 1


def test_a_closed_run_leaves_no_cycle_that_holds_the_scripts_objects(device):
    """Ranks that average gradients count on dropping an old optimizer at the same moment."""
    for _ in range(2):  # A new job, and its successor.
        model = net(device)
        optimizer = torch.optim.AdamW(model.parameters())
        extra = {"all": [lr_scheduler.ExponentialLR(optimizer, 0.9)], "log": {"losses": []}}
        with collector.paused():
            with gpumemd.resume("job", model, optimizer, extra) as run:
                backward(model, device)
                optimizer.step()
                run.commit()
            references = [weakref.ref(each) for each in (model, optimizer)]
            del model, optimizer, extra, run
            assert [each() for each in references] == [None, None]
