"""Sparsity stays right where a script tells ASP nothing: other optimizers, copies and writes."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from ranks import Crew
from test_sparse_asp import assert_product, example, is_two_of_four, mask_of, mlp, train
from test_sparse_permutation import VECTOR, Net, between, linear, permute
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn import functional
from torch.testing import assert_close

import gpumemd
from gpumemd.optimizers import DistributedFusedAdam, FusedAdam
from gpumemd.sparsity import ASP, SparseLinear
from gpumemd.sparsity._writes import Watch

EXACTLY = {"rtol": 0, "atol": 0}
any_optimizer = pytest.mark.parametrize(
    "make", [torch.optim.AdamW, FusedAdam, DistributedFusedAdam]
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def keeps_its_masks(model):
    return all(
        is_two_of_four(layer.weight) and torch.equal(layer.weight != 0, mask_of(layer))
        for layer in model[::2]
    )


@any_optimizer
@pytest.mark.parametrize("made_first", [False, True])
def test_an_optimizer_that_asp_was_not_given_trains_as_one_that_it_was(device, make, made_first):
    """One that was made first has state, which must follow the permutation."""
    results = []
    for given in (True, False):
        torch.manual_seed(0)
        model = mlp(device)
        optimizer = make(model.parameters()) if made_first else None
        for _ in range(2 * made_first):
            model(example(model)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        told = optimizer if given else None
        report = ASP.prune_trained_model(model, told, example_inputs=example(model), effort=0.05)
        assert report.layers["2.weight"].permuted
        optimizer = optimizer or make(model.parameters())
        if given:
            ASP.init_optimizer_for_pruning(optimizer)
        train(model, optimizer)
        assert keeps_its_masks(model)
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_close(*results, **EXACTLY)


@any_optimizer
def test_it_does_so_in_a_job_and_in_its_successors(daemon, device, make):
    def build():
        torch.manual_seed(0)
        model = mlp(device)
        ASP.prune_trained_model(model)
        return model, make(model.parameters())

    plain, optimizer = build()
    train(plain, optimizer, 3)
    for step in range(3):
        model, optimizer = build()
        with gpumemd.resume("job", model, optimizer) as run:
            assert run.step == step
            train(model, optimizer, 1)
            run.commit()
            assert keeps_its_masks(model)
            saved = copy.deepcopy(model.state_dict())
    assert_close(saved, plain.state_dict(), **EXACTLY)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_transformers_trainer_keeps_the_masks(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    ASP.prune_trained_model(model)
    weight = model.transformer.h[0].mlp.c_fc.weight
    before = weight.detach().clone()
    options = {"max_steps": 2, "save_strategy": "no", "report_to": [], "use_cpu": device == "cpu"}
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 8))]
    arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options)
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert torch.equal(weight.cpu() != 0, before != 0)
    assert is_two_of_four(weight, dim=0)
    assert not torch.equal(weight.cpu(), before)


@any_optimizer
def test_a_copy_of_a_pruned_model_keeps_its_masks(device, make):
    model = mlp(device)
    ASP.prune_trained_model(model)
    model = copy.deepcopy(copy.deepcopy(model))
    train(model, make(model.parameters()))
    assert keeps_its_masks(model)


def test_a_whole_pruned_model_loads_with_only_its_own_classes_allowed():
    model = mlp()
    ASP.prune_trained_model(model)
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([type(module) for module in model.modules()]):
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    train(model, torch.optim.AdamW(model.parameters()))
    assert keeps_its_masks(model)


def test_an_optimizer_that_stepped_before_any_pruning_keeps_the_masks(device):
    model, other = mlp(device), mlp(device)
    ASP.prune_trained_model(other)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    train(model, optimizer)
    assert model[0].weight.all()
    ASP.prune_trained_model(model)
    train(model, optimizer)
    assert keeps_its_masks(model)


def test_a_weight_that_has_lost_its_masks_shape_is_refused():
    model = mlp()
    ASP.prune_trained_model(model)
    model[0].weight.data = model[0].weight.data.flatten()
    with pytest.raises(gpumemd.Error, match="would train dense"):
        train(model, torch.optim.SGD(model.parameters()))


def test_a_weight_that_is_computed_after_pruning_is_refused():
    model = mlp()
    ASP.prune_trained_model(model)
    expected = model(x := example(model))
    nn.utils.parametrizations.weight_norm(model[0])
    with pytest.raises(gpumemd.Error, match=r"weight is now computed.* before pruning"):
        model(x)
    assert_close(model.eval()(x), expected)


def on_two_ranks(state, store):
    dist.init_process_group("gloo", f"file://{store}", rank=state["rank"], world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for make in (torch.optim.AdamW, FusedAdam):
        torch.manual_seed(0)
        model = mlp()
        ASP.prune_trained_model(model)
        twin, x = copy.deepcopy(model), example(model)
        fully_shard(model, mesh=mesh)
        for net in (model, twin):
            optimizer = make(net.parameters())
            for _ in range(2):
                net(x).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        assert keeps_its_masks(twin)
        assert_close([p.full_tensor() for p in model.parameters()], list(twin.parameters()))

    for originals in (False, True):
        model = mlp()
        ASP.prune_trained_model(model)
        flat = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=originals
        )
        with pytest.raises(gpumemd.Error, match="would train dense"):
            torch.optim.SGD(flat.parameters()).step()
        with pytest.raises(gpumemd.Error, match="would train dense"):
            flat(x)

    model = experts()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(gpumemd.Error, match="ranks might permute differently"):
        ASP.prune_trained_model(model, example_inputs=(torch.ones(VECTOR), state["rank"]))
    assert_close({key: model.state_dict()[key] for key in before}, before, **EXACTLY)

    # Only the first rank has a second model that shares a layer, as for evaluation.
    model, x = nn.Sequential(linear(), linear(), linear()), torch.ones(VECTOR)
    if state["rank"] == 0:
        other = nn.Sequential(model[0], linear())
        with pytest.raises(gpumemd.Error, match="permute differently: another model shares"):
            ASP.prune_trained_model(model, example_inputs=x)
        ASP.init_model_for_pruning(other)
        report = ASP.compute_sparse_masks(model, example_inputs=x)
        assert [report.layers[f"{i}.weight"].permuted for i in (1, 2)] == [False, True]


def test_fsdp2_keeps_the_masks_and_ranks_never_permute_apart(tmp_path):
    with Crew(2) as crew:
        crew.run(on_two_ranks, tmp_path / "store")


def fooling_the_trace(when):
    return between(lambda m, x: x.flip(-1) if type(x) is torch.Tensor and when(m) else x)


def test_without_a_real_input_no_channel_moves(device):
    model, x = fooling_the_trace(lambda _: True).to(device), torch.randn(VECTOR, device=device)
    before = model(x)
    report = ASP.prune_trained_model(model, mask_calculator=torch.ones_like)
    assert torch.equal(model(x), before)
    assert "no example_inputs" in report.layers["b.weight"].permutation_note


def test_the_check_covers_training_and_sees_through_dropout(device):
    assert not permute(fooling_the_trace(lambda m: m.training).to(device), undone=True)
    noisy = between(lambda m, x: m.drop(functional.dropout(x, 0.5, m.training)), drop=nn.Dropout())
    assert permute(noisy.to(device)) == {"b"}


def experts():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (between(lambda m, x: x) for _ in range(2))

        def forward(self, x, which):
            return (self.second(x) if len(x) * which else self.first(x)) * 1

    return Experts()


def test_channels_that_the_inputs_never_reach_stay():
    model = experts()
    assert permute(model, (torch.randn(VECTOR), 0)) == {"first.b"}
    assert "never reach" in ASP.report(model).layers["second.b.weight"].permutation_note


def test_a_weight_that_an_unknown_model_shares_keeps_its_order():
    model, x = nn.Sequential(linear(), linear(), linear()), torch.randn(VECTOR)
    other = Net(lambda m, x: x @ m.tied, tied=model[0].weight)
    before = other(x)
    assert permute(model) == {"2"}
    assert torch.equal(other(x), before)


def in_inference_mode(weight):
    with torch.inference_mode():
        weight.data.neg_()


def through_an_earlier_alias(weight):
    weight.earlier.neg_()


WRITES = {
    "in place": lambda weight: weight.detach().neg_(),
    "through data": lambda weight: weight.data.neg_(),
    "one row through data": lambda weight: weight.data[3].copy_(weight.data[5]),
    "new data": lambda weight: setattr(weight, "data", -weight.data),
    "in inference mode": in_inference_mode,
    "through an earlier alias": through_an_earlier_alias,
}


def weight_in(memory, device, request):
    values = torch.randn(128, 256, device=device, dtype=torch.bfloat16)
    values *= gpumemd.sparsity.create_mask(values)
    if memory == "pool":
        request.getfixturevalue("daemon")
        pool = gpumemd.open_pool("weights", device)
        request.addfinalizer(pool.close)
        values = pool.tensor("weight", values.shape, values.dtype).copy_(values)
    weight = nn.Parameter(values)
    weight.earlier = weight.data
    return weight


@pytest.mark.parametrize("memory", ["torch", "pool"])
def test_every_watch_notices_every_write_and_no_read(device, request, memory):
    for name, write in WRITES.items():
        weight = weight_in(memory, device, request)
        address = weight.data_ptr()
        first, second = Watch(weight), Watch(weight)
        assert first.compares == (memory == "pool")
        weight.detach().clone()
        assert first.holds(weight) and second.holds(weight), name
        write(weight)
        assert not first.holds(weight), name
        assert Watch(weight).holds(weight), name
        assert not second.holds(weight), name
        assert (weight.data_ptr() == address) == (name != "new data")


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["torch", "pool"])
@torch.no_grad()
def test_a_sparse_linear_follows_every_write(request, memory):
    x = torch.randn(64, 256, device="cuda", dtype=torch.bfloat16)
    for write in WRITES.values():
        dense = nn.Linear(256, 128, device="cuda", dtype=torch.bfloat16)
        dense.weight = weight_in(memory, "cuda", request)
        layer = SparseLinear(dense, always_sparse=True)
        layer(x)
        kernel = layer._kernel
        layer(x)
        assert layer._kernel is kernel
        write(dense.weight)
        assert_product(layer, x)
        dense.bias.data.add_(8)
        assert_product(layer, x)


@pytest.mark.gpu
@torch.no_grad()
def test_a_sparse_linear_masks_a_dense_write_and_stays_sparse():
    dense = nn.Linear(256, 128, device="cuda", dtype=torch.bfloat16)
    ASP.prune_trained_model(dense)
    layer, x = SparseLinear(dense, always_sparse=True), dense.weight.new_empty(64, 256).normal_()
    layer(x)
    values = torch.randn_like(dense.weight) / 16
    dense.weight.data.copy_(values)
    expected = functional.linear(x, values * mask_of(dense), dense.bias)
    assert_close(layer(x), expected, atol=2e-2, rtol=2e-2)
    kernel = layer._kernel
    layer(x)
    assert layer._kernel is kernel


@pytest.mark.gpu
@torch.no_grad()
def test_a_sparse_linear_orders_its_calls_on_two_streams():
    dense = nn.Linear(256, 128, device="cuda", dtype=torch.bfloat16)
    ASP.prune_trained_model(dense)
    layer, x = SparseLinear(dense, always_sparse=True), dense.weight.new_empty(64, 256).normal_()
    expected, first, second = dense(x), torch.cuda.Stream(), torch.cuda.Stream()
    layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(200_000_000)
        early = layer(x)
    with torch.cuda.stream(second):
        late = layer(x)
    second.synchronize()
    assert first.query()
    assert_close([early, late], [expected, expected], atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_follows_the_weight_by_default():
    dense = nn.Linear(256, 128, device="cuda", dtype=torch.bfloat16)
    ASP.prune_trained_model(dense)
    layer, x = SparseLinear(dense), dense.weight.new_empty(64, 256).normal_()
    layer(x)
    layer._small = None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    assert "a graph would miss" in layer.path
    dense.weight.data.neg_()
    graph.replay()
    assert_close(y, dense(x), atol=2e-2, rtol=2e-2)
