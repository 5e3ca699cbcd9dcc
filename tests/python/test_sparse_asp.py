"""ASP's workflow: choosing layers, training with masks, checkpoints and deployment."""

import copy
import gc
import io
import json
import weakref
import zlib

import pytest
import safetensors.torch
import torch
from torch import nn

import gpumemd
from gpumemd import Error, InvalidArgumentError, optimizers
from gpumemd.sparsity import (
    ASP,
    SparseLinear,
    _linear,
    accelerate,
    load_compressed,
    save_compressed,
)

MASK = "__weight_mma_mask"
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "SGD": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
    "FusedAdam": optimizers.FusedAdam,
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=OPTIMIZERS)
def make_optimizer(request):
    return OPTIMIZERS[request.param]


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 16)).to(device)


def example(model):
    return torch.linspace(-1, 1, 64).view(2, 32).to(next(model.parameters()))


def mask_of(module):
    return getattr(module, MASK)


def is_two_of_four(weight, dim=1):
    return ((weight != 0).movedim(dim, -1).unflatten(-1, (-1, 4)).sum(-1) == 2).all()


def train(model, optimizer, steps=3):
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_a_checkpoint_carries_its_mask(device, make_optimizer):
    layer = nn.Linear(16, 8, device=device)
    layer.weight.data.copy_(torch.tensor([1, 2, 3, 4.0]).repeat(8, 4))
    expected = torch.tensor([False, False, True, True], device=device).repeat(8, 4)
    optimizer = make_optimizer(layer.parameters())
    ASP.prune_trained_model(layer, optimizer)
    train(layer, optimizer)
    assert torch.equal(layer.weight != 0, expected)
    saved = through_a_file(layer.state_dict())
    assert list(saved) == ["weight", "bias", MASK]
    assert saved[MASK].dtype == torch.bool

    loaded = nn.Linear(16, 8, device=device)
    optimizer = make_optimizer(loaded.parameters())
    ASP.init_model_for_pruning(loaded)
    ASP.init_optimizer_for_pruning(optimizer)
    train(loaded, optimizer)
    assert not ASP.is_sparsity_enabled()
    loaded.load_state_dict(saved)
    assert ASP.is_sparsity_enabled()
    train(loaded, optimizer, 1)
    assert torch.equal(mask_of(loaded), expected)
    assert torch.equal(loaded.weight != 0, expected)
    assert (loaded.weight == 0).sum() == 64


def test_apexs_buffers_are_what_is_saved_and_loaded():
    model = nn.ModuleDict({"odd": nn.Linear(24, 8), "attention": nn.MultiheadAttention(16, 2)})
    theirs = model.state_dict()
    for path, key in [("attention", "in_proj_weight"), ("attention.out_proj", "weight")]:
        weight = theirs[f"{path}.{key}"]
        mask = theirs[f"{path}.__{key}_mma_mask"] = (torch.arange(16) % 2 == 0).expand_as(weight)
        theirs[f"{path}.__{key}_mma_pruned_p"] = weight * ~mask
        theirs[f"{path}.{key}"] = weight * mask
    dense = model.attention.in_proj_weight.clone()
    ASP.init_model_for_pruning(model, allow_recompute_mask=True)
    model.load_state_dict(theirs, strict=True)
    assert ASP.is_sparsity_enabled()
    ASP.restore_pruned_weights()
    assert torch.equal(model.attention.in_proj_weight, dense)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_known_layer_is_pruned_along_its_inputs(device, dtype):
    class Derived(nn.Linear):
        pass

    transposed = pytest.importorskip("transformers.pytorch_utils").Conv1D(8, 16)
    layers = [Derived(16, 8), nn.Conv1d(16, 8, 3), nn.Conv2d(16, 8, 3), nn.Conv3d(16, 8, 2)]
    attention = nn.MultiheadAttention(16, 2, kdim=32, vdim=32)
    model = nn.ModuleList([*layers, transposed, attention]).to(device, dtype)
    report = ASP.prune_trained_model(model)
    assert [row.pruned for row in report.layers.values()] == [True] * 9
    assert all(is_two_of_four(layer.weight) for layer in [*layers, attention.out_proj])
    assert is_two_of_four(transposed.weight, dim=0)
    assert is_two_of_four(attention.k_proj_weight)


def test_training_matches_masking_by_hand_whatever_pruned_gradients_hold(device, make_optimizer):
    model = nn.Sequential(nn.Conv2d(16, 8, 3), nn.Linear(528, 40))
    model.to(device, memory_format=torch.channels_last)
    twin = copy.deepcopy(model)
    optimizer, reference = make_optimizer(model.parameters()), make_optimizer(twin.parameters())
    train(model, optimizer)
    train(twin, reference)
    ASP.prune_trained_model(model, optimizer, allow_permutation=False)
    for junk in (1e30, torch.inf, torch.nan):
        for ours, theirs in zip(model, twin, strict=True):
            gradient = torch.randn_like(ours.weight)
            ours.weight.grad = gradient.masked_fill(~mask_of(ours), junk)
            theirs.weight.grad = gradient.mul_(mask_of(ours))
        optimizer.step()
        reference.step()
    for ours, theirs in zip(model, twin, strict=True):
        assert torch.equal(ours.weight, theirs.weight * mask_of(ours))
        state = [s for s in optimizer.state[ours.weight].values() if s.shape == ours.weight.shape]
        assert state
        assert not any(tensor[~mask_of(ours)].any() for tensor in state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_more_layers_than_one_launch_takes_in_other_widths(device, dtype):
    model = nn.ModuleList([nn.Linear(16, 8, bias=False) for _ in range(900)])
    model.append(nn.Linear(528, 40))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    ASP.prune_trained_model(model, optimizer, allow_permutation=False)
    model.to(device, dtype)
    train(model, optimizer, 2)
    assert all(torch.equal(layer.weight != 0, mask_of(layer)) for layer in model)
    assert torch.equal(model[-1].weight.grad != 0, mask_of(model[-1]))


def test_layers_that_join_the_optimizer_later_stay_pruned(device, make_optimizer):
    model = mlp(device)
    optimizer = make_optimizer(model[2].parameters())
    ASP.prune_trained_model(model, optimizer)
    train(model, optimizer)
    optimizer.add_param_group({"params": model[0].parameters()})
    train(model, optimizer)
    assert is_two_of_four(model[0].weight) and is_two_of_four(model[2].weight)


def test_a_closure_and_a_scheduler_work(device):
    model, x = mlp(device), torch.randn(8, 32, device=device)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    ASP.prune_trained_model(model, optimizer)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    first = optimizer.step(closure)
    scheduler.step()
    assert optimizer.step(closure=closure) < first
    assert not model[0].weight.grad[~mask_of(model[0])].any()
    assert is_two_of_four(model[0].weight)


def test_weights_are_restored_and_pruned_again(device, make_optimizer):
    model, x = mlp(device), torch.randn(4, 32, device=device)
    dense, optimizer = model(x), make_optimizer(model.parameters())
    ASP.prune_trained_model(model, optimizer, allow_recompute_mask=True, example_inputs=x)
    ASP.compute_sparse_masks(model, seed=1, example_inputs=x)
    assert is_two_of_four(model[2].weight)
    ASP.restore_pruned_weights()
    assert not ASP.is_sparsity_enabled()
    torch.testing.assert_close(model(x), dense)
    train(model, optimizer)
    assert model[2].weight.all()
    ASP.compute_sparse_masks(model)
    train(model, optimizer)
    assert is_two_of_four(model[2].weight)


def test_the_report_says_why_each_layer_is_dense():
    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(8, 16))

    model = nn.ModuleDict({name: nn.Linear(16, 8) for name in ("a", "twin", "no", "ice", "head")})
    model.update({"odd": nn.Linear(12, 8), "conv": nn.Conv1d(16, 8, 1), "custom": Custom()})
    model.update({"tokens": nn.Embedding(8, 16), "wide": nn.Linear(16, 8).double()})
    model.twin.weight, model.head.weight = model.a.weight, model.tokens.weight
    model.ice.requires_grad_(False)
    asked, magnitude = copy.deepcopy(model), model.a.weight.abs().sum().item()
    report = ASP.prune_trained_model(
        model,
        whitelist=[nn.Linear],
        disallowed_layer_names=["no"],
        custom_layer_dict={Custom: ["kernel"]},
    )
    assert {name: row.reason for name, row in report.layers.items()} == {
        "a.weight": "",
        "no.weight": "it is in disallowed_layer_names",
        "ice.weight": "it is frozen",
        "head.weight": "it is tied to 'tokens'; name it in allowed_layer_names to prune it",
        "odd.weight": "12 inputs and 8 outputs are not multiples of 16 and 8",
        "conv.weight": "its type is not in whitelist",
        "custom.kernel": "",
        "wide.weight": "its dtype is torch.float64",
    }
    row = report.layers["a.weight"]
    assert row.magnitude == pytest.approx(magnitude)
    assert row.kept == pytest.approx(model.a.weight.abs().sum().item())
    assert mask_of(model.twin) is mask_of(model.a)
    assert is_two_of_four(model.custom.kernel)
    assert model.tokens.weight.all()
    ASP.prune_trained_model(asked, allowed_layer_names=["head"])
    assert is_two_of_four(asked.tokens.weight)
    assert asked.a.weight.all()


def test_a_pattern_is_a_name_or_a_callable():
    by_name, by_call = mlp(), mlp()
    ASP.prune_trained_model(by_name, mask_calculator="m4n2_2d_best")
    assert all(is_two_of_four(by_name[i].weight, dim) for i in (0, 2) for dim in (0, 1))
    ASP.prune_trained_model(by_call, mask_calculator=lambda weight: (weight > 0).float())
    assert (by_call[0].weight >= 0).all()


def test_several_models_are_pruned_apart_and_are_not_kept_alive():
    first, second = mlp(), mlp()
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1)
    ASP.init_model_for_pruning(first)
    ASP.init_model_for_pruning(second)
    ASP.init_optimizer_for_pruning(optimizer)
    ASP.compute_sparse_masks()
    assert (ASP.is_sparsity_enabled(first), ASP.is_sparsity_enabled(second)) == (False, True)
    ASP.compute_sparse_masks(first)
    train(nn.ModuleList([first, second]), optimizer)
    assert is_two_of_four(first[0].weight) and is_two_of_four(second[0].weight)
    alive = weakref.ref(second[0].weight)
    del first, second, optimizer
    gc.collect()
    assert alive() is None


def test_a_non_finite_weight_is_named_and_nothing_changes(device):
    model = mlp(device)
    model[2].weight.data[3, 5] = torch.inf
    before = copy.deepcopy(model)
    with pytest.raises(InvalidArgumentError, match=r"'2\.weight' holds an infinity"):
        ASP.prune_trained_model(model)
    assert all(map(torch.equal, model.parameters(), before.parameters()))
    model[2].weight.data[3, 5] = 0
    assert ASP.prune_trained_model(model).layers["2.weight"].pruned


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (ASP.compute_sparse_masks, "init_model_for_pruning first"),
        (lambda m: ASP.init_optimizer_for_pruning(torch.optim.SGD(m.parameters())), "no model"),
        (lambda m: ASP.init_model_for_pruning(m, "m8n4"), "no pattern 'm8n4'"),
        (lambda m: ASP.init_model_for_pruning(m, whitelist=[nn.LSTM]), "custom_layer_dict"),
        (lambda m: ASP.init_model_for_pruning(m, allowed_layer_names=["9"]), "no layer has"),
        (lambda m: ASP.init_model_for_pruning(m, custom_layer_dict={nn.ReLU: ["w"]}), "'1.w'"),
        (lambda m: [ASP.init_model_for_pruning(m) for _ in "12"], "already initialised"),
        (lambda m: [ASP.prune_trained_model(m) for _ in "12"], "allow_recompute_mask=True"),
        (lambda m: ASP.prune_trained_model(m, mask_calculator=torch.sum), r"shape \[48, 32\]"),
        (lambda m: save_compressed(m, "unused"), "no pruned weight"),
        (lambda m: SparseLinear(m[0]), "prune it first"),
    ],
)
def test_misuse_names_its_remedy(call, message):
    with pytest.raises(Error, match=message):
        call(mlp())


def deployable(device):
    transposed = pytest.importorskip("transformers.pytorch_utils").Conv1D(64, 64)
    model = nn.Sequential(nn.Embedding(64, 64), transposed, nn.Linear(64, 64), nn.Linear(64, 64))
    model[3].weight = model[0].weight
    return model.to(device, torch.bfloat16)


@pytest.mark.parametrize("int8", [False, True])
def test_an_export_loads_into_a_plain_model(device, tmp_path, int8):
    model, plain, path = deployable(device), deployable(device), tmp_path / "modèle 1.safetensors"
    ASP.prune_trained_model(model)
    accelerate(model)
    save_compressed(model, path, int8=int8)
    stored = safetensors.torch.load_file(path)
    assert stored["1.weight.values"].nbytes == 64 * 32 * (1 if int8 else 2)
    assert "3.weight" not in stored
    assert list(tmp_path.iterdir()) == [path]
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode
    plain.load_state_dict(load_compressed(path, device))
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(theirs, ours, rtol=0, atol=2e-3 if int8 else 0)
        assert not theirs[ours == 0].any()


def test_foreign_and_damaged_files_are_refused(tmp_path):
    model, path = mlp(), tmp_path / "model"
    ASP.prune_trained_model(model)
    save_compressed(model, path)
    whole, tensors = path.read_bytes(), safetensors.torch.load_file(path)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    form = {"shape": [4800, 32], "dtype": "float32", "dim": 1}
    sums = {name: zlib.crc32(tensor.numpy().data) for name, tensor in tensors.items()}
    for index, message in [
        (None, "save_compressed did not write it"),
        ({"version": 2}, "version 2"),
        ({"version": 1}, "damaged"),
        ({"version": 1, "crc32": sums, "compressed": {"0.weight": form}}, "do not make"),
    ]:
        safetensors.torch.save_file(
            tensors, path, index and {"gpumemd.sparsity": json.dumps(index)}
        )
        with pytest.raises(gpumemd.Error, match=message):
            load_compressed(path)
    for damaged in (whole[:-9], whole[:-1000] + bytes([whole[-1000] ^ 1]) + whole[-999:]):
        path.write_bytes(damaged)
        with pytest.raises(gpumemd.Error, match="damaged"):
            load_compressed(path)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoders_fused_path_does_not_pass_its_sparse_linears_by():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    ASP.prune_trained_model(model)
    x, padding = torch.randn(2, 5, 32), torch.arange(5).expand(2, 5) > 3
    expected = model(x, src_key_padding_mask=padding)
    layers = accelerate(model)
    torch.testing.assert_close(model(x, src_key_padding_mask=padding)[:, :4], expected[:, :4])
    assert [layer.path for layer in layers.values()] == ["dense: the weight is not on a GPU"] * 2


def test_an_accelerated_model_computes_the_same_and_says_how(device):
    model, tokens = deployable(device), torch.arange(10, device=device)
    ASP.prune_trained_model(model)
    expected, keys = model(tokens), list(model.state_dict())
    layers = accelerate(model)
    assert (list(layers), list(model.state_dict())) == (["1", "2"], keys)
    assert ASP.is_sparsity_enabled(model)
    model(tokens).sum().backward()
    assert model[2].weight.grad.any()
    reason = {"cpu": "the weight is not on a GPU", "cuda": "gradients are on; use torch.no_grad()"}
    assert layers["2"].path == f"dense: {reason[device]}"
    with torch.no_grad():
        torch.testing.assert_close(model(tokens), expected, atol=1e-2, rtol=2e-2)
        torch.testing.assert_close(copy.deepcopy(model)(tokens), expected, atol=1e-2, rtol=2e-2)
        compiled = torch.compile(model, backend="eager")
        torch.testing.assert_close(compiled(tokens), expected, atol=1e-2, rtol=2e-2)
    layers["2"].always_sparse = True
    with pytest.raises(Error, match="cannot run sparse"):
        model(tokens)


def assert_product(layer, x):
    matrix = layer.weight.t() if layer.weight.shape[0] != layer.out_features else layer.weight
    expected = x.double() @ matrix.double().t() + (0 if layer.bias is None else layer.bias.double())
    y = layer(x)
    assert layer.path == "sparse"
    assert y.shape == expected.shape
    assert (y - expected).norm() < 4e-3 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_the_sparse_product_is_right_at_any_batch(dtype):
    transposed = pytest.importorskip("transformers.pytorch_utils").Conv1D(48, 256)
    model = nn.ModuleList([nn.Linear(256, 128), nn.Linear(16, 16, bias=False), transposed])
    ASP.prune_trained_model(model.to("cuda", dtype))
    for layer in accelerate(model, always_sparse=True).values():
        for batch in [(), (3, 7), (24,), (1000,)]:
            x = torch.randn(*batch, layer.in_features + 1, device="cuda", dtype=dtype)
            assert_product(layer, x[..., 1:])
        layer.weight.neg_()
        assert_product(layer, x[..., 1:])
    del model[0]._buffers["__weight_mma_mask"]  # Which would prune the new values.
    model[0].weight.fill_(1)
    with pytest.raises(Error, match="not 2:4"):
        model[0](torch.ones(8, 256, device="cuda", dtype=dtype))


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_replays_the_sparse_product():
    dense = nn.Linear(256, 128, device="cuda", dtype=torch.float16)
    ASP.prune_trained_model(dense)
    layer, x = SparseLinear(dense, always_sparse=True), dense.weight.new_zeros(64, 256)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, dense(x), atol=5e-3, rtol=5e-3)


def test_few_sizes_serve_every_number_of_rows():
    sizes = {rows: _linear._padded(rows) for rows in range(1, 2**16 + 1)}
    assert all(n % 8 == 0 and 0 <= n - rows < max(8, rows / 8) for rows, n in sizes.items())
    assert len(set(sizes.values())) == 88


@pytest.fixture
def untimed(monkeypatch):
    """A SparseLinear whose shape has not been timed, and its Linear."""
    monkeypatch.setattr(_linear, "_algorithms", {})
    monkeypatch.setattr(_linear, "_timings", {})
    dense = nn.Linear(1024, 128, device="cuda", dtype=torch.bfloat16)
    ASP.prune_trained_model(dense)
    with torch.no_grad():
        yield SparseLinear(dense, always_sparse=True), dense


@pytest.mark.gpu
def test_any_number_of_rows_runs_even_if_the_tuned_algorithm_refuses_it(untimed):
    layer, dense = untimed
    x = dense.weight.new_empty(512, 1024).normal_()
    layer(x)
    _linear._algorithms.update(dict.fromkeys(_linear._algorithms, 10**6))
    for rows in (257, 288, 401, 511):
        torch.testing.assert_close(layer(x[:rows]), dense(x[:rows]), atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
def test_a_refused_product_runs_dense_and_says_why(untimed, caplog):
    layer, dense = untimed
    x = dense.weight.new_empty(64, 1024).normal_()
    layer(x)
    _linear._timings.update(dict.fromkeys(_linear._timings, (10**6, 0.5)))
    layer.always_sparse = False
    assert torch.equal(layer(x), dense(x))
    assert layer.path.startswith("dense: there is no algorithm")
    assert "runs dense: there is no algorithm" in caplog.text


@pytest.mark.gpu
def test_a_graph_outlives_other_plans_and_a_new_weight(untimed, monkeypatch):
    layer, dense = untimed
    x, graph = dense.weight.new_empty(2048, 1024).normal_(), torch.cuda.CUDAGraph()
    expected = layer(x[:64])
    with torch.cuda.graph(graph):
        y = layer(x[:64])
    monkeypatch.setattr(_linear, "_padded", lambda rows: rows)
    for rows in range(72, 1200, 8):
        layer._kernel(x[:rows], 0)
    dense.weight.neg_()
    layer(x[:64])
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("allow", [False, True])
def test_apexs_switch_for_permutation(allow):
    model = mlp()
    ASP.init_model_for_pruning(model, allow_permutation=not allow)
    ASP.set_permutation_saving_params(allow_permutation=allow)
    with pytest.raises(InvalidArgumentError, match="no graph to save"):
        ASP.set_permutation_saving_params(save_permutation_graph=True)
    ASP.compute_sparse_masks(example_inputs=example(model))
    assert ASP.report(model).layers["2.weight"].permuted == allow
