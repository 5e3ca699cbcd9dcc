"""Permutation leaves a model's output as it was, and gains wherever that is safe."""

import collections
import copy
import dataclasses
import enum
import functools
import logging
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import gpumemd
from gpumemd.sparsity import ASP


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


class Untraceable(nn.Module):
    def forward(self, x):
        return x.flip(-1) if len(x) else x


def conv(inputs=32, outputs=32, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def linear(inputs=32, outputs=32):
    return nn.Linear(inputs, outputs)


def mlp():
    return nn.Sequential(linear(), nn.GELU(), linear())


def between(run, make=linear, **parts):
    return Net(lambda m, x: m.b(run(m, m.a(x))), a=make(), b=make(), **parts)


def convs(*middle, last=None):
    return nn.Sequential(conv(), *middle, last or conv())


class Stack(nn.Module):
    """Cannot be traced, and so hides how it uses its parts."""

    def __init__(self):
        super().__init__()
        self.called, self.iterated = mlp(), mlp()
        self.reached = Net(lambda m, x: m.down(m.up(x)), up=linear(), down=linear())
        self.asked = Features()

    def forward(self, x):
        x = self.reached(self.called(x)) if len(x) else x
        total = self.reached.up(x) + self.asked.features(x) + self.asked(x)
        for layer in self.iterated:
            x = layer(x)
            total = total + x
        return total


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(), linear()

    def features(self, x):
        return self.first(x)

    def forward(self, x):
        return self.second(self.features(x))


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = linear(), linear(), linear()

    def forward(self, x, gate=None):
        x = self.a(x)
        return self.c(self.b(x * gate if gate is not None else x.roll(1, -1)))


class Rolled(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x.roll(1, 1), weight, bias)


def hooked():
    model = nn.Sequential(linear(), linear(), linear(), linear())
    model[0].register_forward_hook(lambda _m, _x, y: y.cumsum(-1))
    return model


def tied():
    model = nn.Sequential(linear(), linear(), linear(), linear(), linear())
    model[3].weight = model[1].weight
    return model


def overlapping():
    model = nn.Sequential(linear(), linear(), linear(32, 16))
    model[2].weight = nn.Parameter(model[0].weight.data[16:])
    return model


def parametrized_attention():
    model = between(lambda m, x: m.layer(x), layer=transformer(nn.TransformerEncoderLayer))
    nn.utils.parametrizations.weight_norm(model.layer.self_attn.out_proj)
    return model


def store(m, x):
    m.hidden = x
    return x


def nested_loops(kind):
    class Stages(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = kind([mlp(), mlp()])

        def forward(self, x):
            total = 0 * len(x)
            for stage in self.stages:
                for layer in stage:
                    x = layer(x)
                    total = total + x
            return total

    return Stages()


class Indexing(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([mlp()])

    def forward(self, x):
        return functional.linear(x, self.blocks[0][0].weight) * len(x)


class Keywords(Optional):
    def forward(self, x, **options):
        x = self.a(x)
        return x if options.get("features") else self.c(self.b(x))


class TwoOptions(Optional):
    def forward(self, x, y=None, z=None):
        x = self.a(x)
        return self.c(self.b(x + y if y is not None and z is None else x))


def tap(stage, x):
    total = 0
    for layer in stage:
        x = layer(x)
        total = total + x
    return total


def tap_first(model, x):
    return model.body[0](x) + model.body(x) + model.safe(x)


def tap_inner(block, x):
    return block.b(block.a(x)) + block.a(x)


class Helped(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages, self.safe = nn.ModuleList([mlp()]), mlp()

    def forward(self, x):
        return sum(tap(stage, self.safe(x)) for stage in self.stages) * len(x)


class HandsOverItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.other = mlp(), between(lambda m, x: x)
        self.safe = Net(lambda m, x: m.d(m.c(x)), c=linear(), d=linear())

    def forward(self, x):
        return tap_first(self, x) * len(x) + tap_inner(self.other, x)


def chunked(combine):
    return Net(lambda m, x: m.b(combine(m.a(x))), a=linear(32, 64), b=linear())


def gate(x):
    first, second = x.chunk(2, dim=-1)
    return first * functional.silu(second)


def excite(m, x):
    n, c, _, _ = x.size()
    gate = m.up(m.down(functional.adaptive_avg_pool2d(x, 1).view(n, c)).relu())
    return x * gate.sigmoid().view(n, c, 1, 1)


def residual(m, x):
    x = m.norm(m.a(x)).relu()
    x = x + m.c(m.b(x).relu())
    return m.fc(torch.flatten(m.pool(m.d(x) + m.e(x)), 1))


def inline_block(m, x):
    assert x.size(-1) == 32
    x = x + functional.scaled_dot_product_attention(*m.qkv(x).chunk(3, -1))
    return x + m.down(m.up(x).relu())


def blocks():
    parts = lambda: {"qkv": linear(32, 96), "up": linear(), "down": linear()}  # noqa: E731
    return nn.Sequential(Net(inline_block, **parts()), Net(inline_block, **parts()))


def transformer(kind, **options):
    return kind(32, 2, 64, dropout=0, batch_first=True, **options)


VECTOR, SEQUENCE, IMAGE = (6, 32), (2, 5, 32), (3, 32, 4, 4)
# Each model, its input, and the layers whose inputs must be permuted; no others may be.
CASES = {
    "mlp": (mlp, SEQUENCE, "2"),
    "batch norm 1d": (lambda: nn.Sequential(linear(), nn.BatchNorm1d(32), linear()), VECTOR, "2"),
    "residuals and siblings": (
        lambda: Net(
            residual,
            **{name: conv(size=3) for name in "abcde"},
            norm=nn.BatchNorm2d(32),
            pool=nn.AdaptiveAvgPool2d(1),
            fc=linear(),
        ),
        IMAGE,
        "b c d e fc",
    ),
    "depthwise": (lambda: convs(conv(size=3, groups=32), nn.PReLU(32)), IMAGE, "3"),
    "depthwise, twice as wide": (
        lambda: between(
            lambda m, x: x + m.narrow(m.wide(x)),
            conv,
            wide=conv(32, 64, groups=32),
            narrow=conv(64),
        ),
        IMAGE,
        "b narrow",
    ),
    "grouped": (
        lambda: convs(conv(size=3, groups=2), nn.InstanceNorm2d(32, affine=True)),
        IMAGE,
        "1 3",
    ),
    "narrow groups": (lambda: convs(conv(groups=8)), IMAGE, ""),
    "group norm": (lambda: convs(nn.GroupNorm(2, 32), nn.MaxPool2d(2)), IMAGE, "3"),
    "transposed": (lambda: convs(nn.ConvTranspose2d(32, 32, 2, groups=2)), IMAGE, "2"),
    "conv1d": (lambda: nn.Sequential(nn.Conv1d(32, 32, 3), nn.Conv1d(32, 8, 1)), (2, 32, 5), "1"),
    "conv3d": (
        lambda: nn.Sequential(nn.Conv3d(32, 16, 1), nn.BatchNorm3d(16), nn.Conv3d(16, 8, 2)),
        (2, 32, 2, 2, 2),
        "2",
    ),
    "concatenation": (
        lambda: Net(
            lambda m, x: m.c(m.norm(torch.cat([m.a(x), m.b(x)], 1))),
            a=conv(32, 16),
            b=conv(),
            norm=nn.BatchNorm2d(48),
            c=conv(48),
        ),
        IMAGE,
        "c",
    ),
    "flattened beside a sibling": (
        lambda: Net(
            lambda m, x: m.fc((y := m.a(x)).view(y.size(0), -1)) + m.b(y).mean((2, 3)),
            a=conv(),
            b=conv(),
            fc=linear(512),
        ),
        IMAGE,
        "b fc",
    ),
    "squeeze and excite": (
        lambda: between(excite, conv, down=linear(32, 16), up=linear(16)),
        IMAGE,
        "b down up",
    ),
    "channels last": (
        lambda: between(
            lambda m, x: (m.fc(m.norm(x.permute(0, 2, 3, 1))) * m.gain).permute(0, 3, 1, 2),
            conv,
            norm=nn.LayerNorm(32),
            fc=linear(),
            gain=nn.Parameter(torch.randn(32)),
        ),
        IMAGE,
        "b fc",
    ),
    "gated": (
        lambda: Net(
            lambda m, x: m.c(functional.silu(m.a(x)) * m.b(x)), **{n: linear() for n in "abc"}
        ),
        SEQUENCE,
        "c",
    ),
    "tied": (tied, VECTOR, "1 2 4"),
    "attention": (
        lambda: between(
            lambda m, x: m.attention(x, x, x)[0],
            attention=nn.MultiheadAttention(32, 2, add_bias_kv=True),
        ),
        SEQUENCE,
        "attention attention.out_proj b",
    ),
    "encoder": (
        lambda: nn.TransformerEncoder(transformer(nn.TransformerEncoderLayer), 1),
        SEQUENCE,
        "layers.0.self_attn.out_proj layers.0.linear2",
    ),
    "decoder": (
        lambda: between(lambda m, x: m.d(x, x), d=transformer(nn.TransformerDecoderLayer)),
        SEQUENCE,
        "b d.linear1 d.linear2 d.self_attn d.self_attn.out_proj d.multihead_attn "
        "d.multihead_attn.out_proj",
    ),
    "around an untraceable layer": (
        lambda: nn.Sequential(linear(), linear(), Untraceable(), linear(), linear()),
        VECTOR,
        "1 4",
    ),
    "an assertion and a starred argument": (blocks, SEQUENCE, "0.down 1.down"),
    "two safe branches": (
        lambda: between(lambda m, x: x.tanh() if x.dim() > 2 else x),
        VECTOR,
        "b",
    ),
    "one unsafe branch": (
        lambda: between(lambda m, x: x if x.dim() > 2 else x.flip(-1)),
        VECTOR,
        "",
    ),
    "untraceable parent": (Stack, VECTOR, "called.2"),
    "nested loops": (lambda: nested_loops(nn.ModuleList), VECTOR, ""),
    "nested loops in a sequence": (lambda: nested_loops(lambda x: nn.Sequential(*x)), VECTOR, ""),
    "indexed twice": (Indexing, VECTOR, ""),
    "a helper loops": (Helped, VECTOR, "safe.2"),
    "a helper takes the model": (HandsOverItself, VECTOR, "safe.d"),
    "a helper in an attribute": (
        lambda: Net(functools.partial(lambda m, x: tap(m.body, x) * len(x)), body=mlp()),
        VECTOR,
        "",
    ),
    "chunks": (lambda: chunked(gate), SEQUENCE, "b"),
    "one chunk": (lambda: chunked(lambda x: torch.chunk(x, 2, -1)[1]), SEQUENCE, "b"),
    "chunks and a slice": (lambda: chunked(lambda x: gate(x) + x[..., 8:40]), SEQUENCE, ""),
    "chunks of the batch": (lambda: between(lambda m, x: x.chunk(2)[0].flip(-1)), VECTOR, ""),
    "keywords": (Keywords, VECTOR, ""),
    "one of two options": (TwoOptions, VECTOR, "c"),
    "stored activation": (lambda: between(store), VECTOR, ""),
    "idle layer": (lambda: between(lambda m, x: m.c(x), c=mlp(), idle=linear()), VECTOR, "c.2"),
    "only with gradients": (
        lambda: between(lambda m, x: x.flip(-1) if torch.is_grad_enabled() else x),
        VECTOR,
        "",
    ),
    "parametrized attention": (parametrized_attention, SEQUENCE, ""),
    "optional argument": (Optional, VECTOR, "c"),
    "hook": (hooked, VECTOR, "2 3"),
    "overridden helper": (lambda: nn.Sequential(conv(), Rolled(32, 32, 1), conv()), IMAGE, ""),
    "weight norm": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(linear()), linear()),
        VECTOR,
        "",
    ),
    "slice": (lambda: between(lambda m, x: x * x[..., :1]), VECTOR, ""),
    "heads": (lambda: between(lambda m, x: x.view(-1, 4, 8).softmax(-1).flatten(1)), VECTOR, ""),
    "constant": (lambda: between(lambda m, x: x * torch.arange(32, device=x.device)), VECTOR, ""),
    "plain attribute": (
        lambda: between(lambda m, x: x * m.gain.to(x.device), gain=torch.randn(32)),
        VECTOR,
        "",
    ),
    "only in training": (lambda: between(lambda m, x: x.flip(-1) if m.training else x), VECTOR, ""),
    "another axis": (lambda: nn.Sequential(conv(), linear()), (2, 32, 3, 32), ""),
    "transpose": (lambda: between(lambda m, x: x.transpose(-1, -2)), (32, 32), ""),
    "weight read directly": (lambda: between(lambda m, x: x + m.a.weight[0, 0]), VECTOR, ""),
    "weight read untraced": (
        lambda: between(lambda m, x: x + next(m.parameters())[0, 0]),
        VECTOR,
        "",
    ),
    "hidden value returned": (
        lambda: Net(lambda m, x: m.b(y := m.a(x)) + y.cumsum(-1), a=linear(), b=linear()),
        VECTOR,
        "",
    ),
}


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def permute(model, inputs=None, undone=False):
    """Permutes without pruning, and returns the layers whose inputs moved.

    Unless `undone`, the trace alone must have been right.
    """
    if inputs is None:
        inputs = torch.randn(VECTOR, device=next(model.parameters()).device)
    ASP.init_model_for_pruning(model, torch.ones_like, verbosity=0)
    report = ASP.compute_sparse_masks(model, effort=0.05, example_inputs=inputs)
    assert undone == any("changed the" in row.permutation_note for row in report.layers.values())
    return {name.rpartition(".")[0] for name, row in report.layers.items() if row.permuted}


def randomized(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and (tensor.dim() == 1 or tensor.std() == 0):
            tensor.uniform_(0.5, 1.5)
    return model


@pytest.mark.parametrize("case", CASES)
def test_the_output_is_unchanged(device, case):
    make, shape, expected = CASES[case]
    model, x = randomized(make()).to(device), torch.randn(shape, device=device)
    original = copy.deepcopy(model)
    assert permute(model, x) == set(expected.split())
    assert all(module.training for module in model.modules())
    for training in (False, True):
        ours, theirs = model.train(training)(x), original.train(training)(x)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["GPT2", "Bert", "Llama", "Phi3", "OPT", "Albert"])
def test_the_mlps_of_hugging_face_models_are_permuted(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "ffn_dim": 64}
    config = getattr(transformers, f"{family}Config")(vocab_size=64, num_hidden_layers=2, **sizes)
    model = randomized(getattr(transformers, f"{family}Model")(config)).eval()
    tokens = torch.randint(64, (2, 7))
    before = model(tokens).last_hidden_state
    name = {
        "GPT2": "h.{}.mlp.c_proj",
        "Bert": "encoder.layer.{}.output.dense",
        "Llama": "layers.{}.mlp.down_proj",
        "Phi3": "layers.{}.mlp.down_proj",
        "OPT": "decoder.layers.{}.fc2",
        "Albert": "encoder.albert_layer_groups.0.albert_layers.0.ffn_output",
    }[family]
    assert permute(model, tokens) >= {name.format(0), name.format(1)}
    torch.testing.assert_close(model(tokens).last_hidden_state, before, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        torch.optim.Adafactor,
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        gpumemd.optimizers.FusedAdam,
    ],
)
def test_moments_and_gradients_move_with_their_weights(device, make):
    model = nn.Sequential(linear(), nn.LayerNorm(32), nn.Tanh(), linear()).to(device)
    twin, x = copy.deepcopy(model), torch.randn(16, 32, device=device)
    optimizers = make(model.parameters()), make(twin.parameters())
    for step in range(4):
        for net, optimizer in zip((model, twin), optimizers, strict=True):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            if step == 2 and net is model:
                assert permute(model) == {"3"}
            optimizer.step()
    torch.testing.assert_close(model(x), twin(x))


def test_state_that_cannot_be_moved_keeps_the_order():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    optimizer.step(lambda: (loss := model(torch.ones(32)).sum(), loss.backward())[0])
    assert not permute(model)
    assert "LBFGS's state" in ASP.report(model).layers["2.weight"].permutation_note


def with_flat_norm():
    return randomized(nn.Sequential(linear(), nn.BatchNorm1d(32), linear())).eval()


def test_a_batch_norm_over_another_dimension_is_noticed():
    model, x = with_flat_norm(), torch.randn(2, 32, 32)
    checked, before = copy.deepcopy(model), model(x)
    assert not permute(checked, x)
    assert torch.equal(checked(x), before)
    assert permute(model, x[0]) == {"2"}
    with pytest.raises(gpumemd.Error, match=r"permuted as if its input were \[N, C\]"):
        model(x)
    torch.testing.assert_close(model(x[0]), checked(x[0]))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_permuted_batch_norm_can_be_scripted():
    model, x = with_flat_norm(), torch.randn(VECTOR)
    before = model(x)
    assert permute(model) == {"2"}
    torch.testing.assert_close(torch.jit.script(model)(x), before)


def test_weights_that_overlap_keep_their_order():
    assert not permute(overlapping())


def test_example_inputs_undo_what_a_trace_got_wrong():
    model = between(lambda m, x: x.flip(-1) if type(x) is torch.Tensor else x)
    x = torch.randn(VECTOR)
    before = model(x)
    assert not permute(model, (x,), undone=True)
    assert "changed the output" in ASP.report(model).layers["b.weight"].permutation_note
    assert torch.equal(model(x), before)
    assert permute(mlp(), x) == {"2"}


def test_tracing_leaves_nothing_on_the_model():
    def remember(m, x):
        m.last = x
        m.history.append(x)
        return x

    model = between(remember, last=None, history=[])
    permute(model)
    assert (model.last, model.history) == (None, [])


@dataclasses.dataclass(slots=True)
class Box:
    value: object = None


ELSEWHERE = []
# A place to keep a value, how a forward writes to it, and what it holds.
STORES = {
    "deque": (lambda: collections.deque([1], 2), lambda s, x: s.append(x), list),
    "nested": (lambda: {"h": ([],)}, lambda s, x: s["h"][0].append(x), lambda s: s["h"][0][:]),
    "namespace": (types.SimpleNamespace, lambda s, x: setattr(s, "h", x), lambda s: {**vars(s)}),
    "slots": (Box, lambda s, x: setattr(s, "value", x), lambda s: s.value),
}


@pytest.mark.parametrize("kind", STORES)
def test_a_stored_value_keeps_its_order_and_is_taken_out_again(kind):
    make, write, read = STORES[kind]

    def remember(m, x):
        write(m.store, x)
        m.calls += 1
        m.counts["all"].data[:2] += 1
        return m.c(x)

    state = {"store": make(), "calls": torch.zeros(()), "counts": {"all": torch.zeros(4)}}
    model = between(remember, c=linear(), **state)
    assert permute(model) == {"b"}
    assert read(model.store) == read(make())
    assert model.calls == model.counts["all"].sum() == 0


@pytest.mark.parametrize(("read", "expected"), [(len, {"b"}), (sum, set())])
def test_a_value_stored_outside_the_model_keeps_its_order(read, expected):
    model = between(lambda m, x: (ELSEWHERE.append(x), read(ELSEWHERE), m.c(x))[2], c=linear())
    assert permute(model) == expected
    ELSEWHERE.clear()


class Wanted(enum.Enum):
    HIDDEN = 1


def lacks(value):
    return value is None


class Asked(Optional):
    def __init__(self, wants_hidden):
        super().__init__()
        self.wants_hidden = wants_hidden

    def forward(self, x, option):
        hidden = self.a(x)
        output = self.c(self.b(hidden))
        return hidden if self.wants_hidden(option) else output


class AskedByDefault(Asked):
    def forward(self, x, option="logits"):
        return super().forward(x, option)


@pytest.mark.parametrize("kind", [Asked, AskedByDefault])
@pytest.mark.parametrize(
    ("wants_hidden", "option", "expected"),
    [
        (lacks, None, {"c"}),
        (lambda option: option is True, True, {"c"}),
        (lambda option: option is False, False, {"c"}),
        (lambda option: option is Wanted.HIDDEN, Wanted.HIDDEN, {"c"}),
        ({"hidden": True}.get, "hidden", set()),
    ],
)
def test_an_argument_that_is_tested_by_identity_or_as_a_key(kind, wants_hidden, option, expected):
    model, x = kind(wants_hidden), torch.randn(VECTOR)
    before = model(x, option)
    assert permute(model, (x, option)) == expected
    assert torch.equal(model(x, option), before)


def with_buffer(persistent):
    model = between(lambda m, x: x - m.mean if m.task else x)
    model.register_buffer("mean", torch.randn(32), persistent)
    return model


def headed(run, heads):
    return Net(lambda m, x: run(m, m.a(x)), a=linear(), heads=heads)


IDLE = {
    "holder": lambda: headed(
        lambda m, h: m.heads.aux(h) if m.task else m.heads.cls(h),
        Net(None, cls=linear(), aux=linear()),
    ),
    "holder that runs": lambda: between(
        lambda m, h: m.heads.aux(h) if m.task else (m.heads(torch.ones(32)), h)[1],
        heads=Net(lambda m, x: m.own(x), own=linear(), aux=linear()),
    ),
    "sequence": lambda: headed(lambda m, h: m.heads[m.task](h), nn.Sequential(linear(), linear())),
    "buffer": lambda: with_buffer(True),
    "unsaved buffer": lambda: with_buffer(False),
    "attribute": lambda: between(lambda m, x: x - m.mean if m.task else x, mean=torch.randn(32)),
}


@pytest.mark.parametrize("case", IDLE)
def test_what_a_flag_leaves_idle_still_reads_the_old_order(case):
    model, x = IDLE[case](), torch.randn(VECTOR)
    model.task = 1
    before = model(x)
    model.task = 0
    assert not permute(model)
    model.task = 1
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("wrap", [Box, lambda y: [types.SimpleNamespace(y={"y": y})]])
def test_example_inputs_see_into_any_output(wrap):
    inner = between(lambda m, x: x.flip(-1) if type(x) is torch.Tensor else x)
    model = Net(lambda m, x: wrap(m.inner(x)) if len(x) else None, inner=inner)
    assert not permute(model, undone=True)
    assert "changed the output" in ASP.report(model).layers["inner.b.weight"].permutation_note


def test_example_inputs_need_an_output_to_compare():
    model = Net(lambda m, x: m.body(x).sum().item(), body=mlp())
    before = copy.deepcopy(model)
    with pytest.raises(gpumemd.InvalidArgumentError, match="holds no tensor"):
        ASP.prune_trained_model(model, example_inputs=torch.randn(VECTOR))
    assert all(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize("take", [lambda backbone: backbone, copy.deepcopy])
def test_a_backbone_that_is_already_pruned_stays_under_its_masks(take):
    backbone, options = mlp(), {"effort": 0.05, "example_inputs": torch.randn(VECTOR)}
    ASP.prune_trained_model(backbone, **options)
    model = nn.Sequential(take(backbone), linear(), linear())
    before = copy.deepcopy(model[0].state_dict())
    report = ASP.prune_trained_model(model, disallowed_layer_names=["0"], **options)
    torch.testing.assert_close(model[0].state_dict(), before, rtol=0, atol=0)
    assert "another pruning" in report.layers["1.weight"].permutation_note
    assert report.layers["2.weight"].permuted


def test_a_trunk_that_another_model_shares_keeps_its_order():
    trunk, x = linear(), torch.randn(VECTOR)
    first, second = (nn.Sequential(trunk, linear(), linear()) for _ in range(2))
    before = second(x)
    assert permute(first) == {"2"}
    assert "shares a layer" in ASP.report(first).layers["1.weight"].permutation_note
    assert torch.equal(second(x), before)


def test_pruning_keeps_more_and_says_what_it_left_alone(device, caplog):
    model = nn.Sequential(linear(), linear(), Untraceable(), linear()).to(device)
    twin = copy.deepcopy(model)
    with caplog.at_level(logging.INFO, "gpumemd"):
        x = torch.randn(VECTOR, device=device)
        report = ASP.prune_trained_model(model, verbosity=3, example_inputs=x)
    plain = ASP.prune_trained_model(twin, allow_permutation=False)
    assert report.kept > plain.kept == report.kept_unpermuted
    assert model[1].weight.abs().sum() > twin[1].weight.abs().sum()
    assert "not permuted: they are the input of the model" in caplog.text
    assert "not permuted: they pass through '2', a Untraceable" in caplog.text
