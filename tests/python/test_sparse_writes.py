"""Pruned weights stay zero under updates that make no backward pass."""

import copy
import warnings

import pytest
import torch
from test_sparse_asp import example, mask_of, mlp, train
from torch import nn
from torch.export import export
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gpumemd
from gpumemd.optimizers import FusedAdam
from gpumemd.sparsity import ASP, accelerate, load_compressed, save_compressed


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def moving_average(model, dense):
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        ours.data.mul_(0.9).add_(theirs.data, alpha=0.1)


def dense_checkpoint(model, dense):
    model.load_state_dict(dense.state_dict(), strict=False)


def evolution(model, _dense):
    torch.manual_seed(1)
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector + 0.1 * torch.randn_like(vector), model.parameters())


def written(make, update, prepare=lambda model: None):
    """Returns a pruned model after the update, and a plain one that was masked by hand after it."""
    model, dense, plain = make(), make(), make()
    ASP.prune_trained_model(model)
    prepare(model)
    state = model.state_dict()
    plain.load_state_dict(state, strict=False)
    update(model, dense)
    update(plain, dense)
    for name, parameter in plain.named_parameters():
        path, _, key = name.rpartition(".")
        parameter.data *= state.get(f"{path}.__{key}_mma_mask".lstrip("."), 1)
    return model, plain


def in_training(model, x, _folder):
    return model(x)


def in_inference(model, x, _folder):
    with torch.inference_mode():
        return model.eval()(x)


def compiled(model, x, _folder):
    torch.compiler.reset()
    with torch.no_grad():
        y = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    assert all(isinstance(p, nn.Parameter) for p in model.parameters())
    return y


def scripted(model, x, _folder):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        return torch.jit.script(model)(x)


def transformed(model, x, _folder):
    return torch.func.vjp(torch.func.vmap(model), x)[0]


def exported(model, x, _folder):
    return torch.export.export(model.eval(), (x,)).module()(x)


def exported_by_an_early_import(model, x, _folder):
    return export(model.eval(), (x,)).module()(x)


def saved(model, x, _folder):
    plain = mlp(x.device)
    plain.load_state_dict(model.state_dict(), strict=False)
    return plain(x)


def compressed(model, x, folder):
    save_compressed(model, folder / "model.safetensors")
    plain = mlp(x.device)
    plain.load_state_dict(load_compressed(folder / "model.safetensors"))
    return plain(x)


def accelerated(model, x, _folder):
    assert list(accelerate(model)) == ["0", "2"]
    return model(x)


@pytest.mark.parametrize("update", [moving_average, dense_checkpoint, evolution])
@pytest.mark.parametrize(
    "read", [in_training, in_inference, compiled, scripted, saved, compressed, accelerated]
)
def test_whatever_reads_the_weights_finds_them_pruned(device, tmp_path, update, read):
    model, plain = written(lambda: mlp(device), update, lambda model: model(example(model)))
    x = example(model)
    assert_close(read(model, x, tmp_path), plain(x))


@pytest.mark.parametrize("read", [transformed, exported, exported_by_an_early_import])
def test_so_do_pytorchs_transforms(device, tmp_path, read):
    model, plain = written(lambda: mlp(device), moving_average)
    assert_close(read(model, example(model), tmp_path), plain(example(model)))


@pytest.mark.parametrize("prepare", [accelerate, lambda model: accelerate(model.eval())])
def test_a_sparse_linear_keeps_its_mask(device, prepare):
    model, plain = written(lambda: mlp(device), moving_average, prepare)
    assert_close(model(example(model)), plain(example(model)))


@pytest.mark.parametrize("read", [in_training, in_inference, compiled, scripted])
def test_so_does_a_layer_whose_parent_only_reads_its_weight(device, tmp_path, read):
    def make():
        return nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, device=device)

    x = torch.randn(2, 3, 16, device=device)
    model, plain = written(make, moving_average, lambda model: model(x))
    assert_close(read(model, x, tmp_path), plain(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [torch.optim.AdamW, FusedAdam])
@pytest.mark.parametrize(
    ("update", "read"), [(dense_checkpoint, in_training), (moving_average, in_inference)]
)
def test_so_does_a_model_that_an_optimizer_trains(device, tmp_path, make, update, read):
    kept = []

    def step(model):
        kept.append(make(model.parameters()))
        train(model, kept[0])

    model, plain = written(lambda: mlp(device), update, step)
    assert_close(read(model, example(model), tmp_path), plain(example(model)))


def test_training_with_an_optimizer_makes_no_pass_over_the_weights():
    model = mlp()
    ASP.prune_trained_model(model, optimizer := FusedAdam(model.parameters()))

    def passes():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(example(model))
        return sum(event.name == "aten::mul_" for event in profile.events())

    assert passes() == 2
    train(model, optimizer, 1)
    assert passes() == 0


@pytest.mark.parametrize("read", [in_inference, compiled, saved])
def test_reading_between_forward_and_backward_is_allowed(device, tmp_path, read):
    model, plain = written(lambda: mlp(device), moving_average)
    x = example(model).requires_grad_()
    y = model(x)
    read(model, x.detach(), tmp_path)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(plain(x).sum(), x))


def test_an_average_over_dense_and_pruned_steps_is_pruned():
    model, x = mlp(), example(mlp())
    dense = copy.deepcopy(model)
    ASP.init_model_for_pruning(model)
    average = AveragedModel(model)
    average.update_parameters(model)
    with pytest.raises(gpumemd.Error, match=r"AveragedModel .* make it after pruning"):
        ASP.compute_sparse_masks(model, example_inputs=x)
    ASP.compute_sparse_masks(model)
    average.update_parameters(model)
    for ours, theirs in zip(model[::2], dense[::2], strict=True):
        theirs.weight.data *= mask_of(ours)
    assert_close(average(x), dense(x))


def test_the_values_of_a_dense_checkpoint_are_the_ones_restored(device):
    model, dense = mlp(device), mlp(device)
    ASP.prune_trained_model(model, allow_recompute_mask=True)
    dense_checkpoint(model, dense)
    model(example(model))
    ASP.restore_pruned_weights(model)
    assert_close(list(model.parameters()), list(dense.parameters()), rtol=0, atol=0)


def test_a_checkpoint_may_bring_its_masks_after_its_weights():
    model, other = mlp(), mlp()
    for each in (model, other):
        ASP.prune_trained_model(each)
    for key, value in other.state_dict().items():
        model.load_state_dict({key: value}, strict=False)
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_a_checkpointed_model_compiles_for_evaluation():
    model, plain = written(lambda: Checkpointed(*mlp()), moving_average)
    x = example(model)
    assert_close(compiled(model, x, None), plain(x))
    torch.compile(model.eval(), backend="aot_eager", fullgraph=True)(x).sum().backward()
    plain(x).sum().backward()
    assert_close(model[0].weight.grad, plain[0].weight.grad * mask_of(model[0]))


def test_functional_call_leaves_the_callers_parameters_alone():
    model, dense = mlp(), mlp()
    ASP.prune_trained_model(model)
    expected = dense(x := example(model))
    assert_close(torch.func.functional_call(model, dict(dense.named_parameters()), x), expected)
    assert torch.equal(dense(x), expected)


def test_the_masks_are_applied_after_a_hook_that_brings_the_weight():
    model, dense = mlp(), mlp()
    ASP.prune_trained_model(model)
    model[0].register_forward_pre_hook(lambda layer, _: moving_average(layer, dense[0]))
    for _ in range(2):
        model(example(model))
    assert not model[0].weight[~mask_of(model[0])].any()


def quantized_by_torchao(model):
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(model, ao.Int8WeightOnlyConfig())


def quantized_by_pytorch(model):
    torch.ao.quantization.quantize_dynamic(model, inplace=True)


def fused(model):
    model[1] = nn.ReLU().eval()
    torch.ao.quantization.fuse_modules(model, ["0", "1"], inplace=True)


def in_csr(model):
    model[0].weight = nn.Parameter(model[0].weight.detach().to_sparse_csr(), requires_grad=False)


def in_float8(model):
    model.to(torch.float8_e4m3fn).state_dict()
    model.float()


def with_float_masks(model):
    model.type(torch.float32)


@pytest.mark.filterwarnings("ignore")  # PyTorch calls most of these deprecated or unfinished.
@pytest.mark.parametrize(
    ("convert", "read"),
    [
        (quantized_by_torchao, compiled),
        (quantized_by_pytorch, scripted),
        (fused, exported),
        (fused, compiled),
        (in_csr, in_training),
        (in_float8, in_inference),
        (with_float_masks, in_inference),
        (with_float_masks, compiled),
    ],
)
def test_a_pruned_model_can_be_converted_like_a_plain_one(convert, read):
    model, plain = written(mlp, lambda *_: None)
    x = example(model)
    for each in (model, plain):
        convert(each.eval())
    assert_close(read(model, x, None), plain(x))


@pytest.mark.filterwarnings("ignore")  # PyTorch calls its quantization deprecated.
def test_quantization_aware_training_never_goes_dense():
    model = mlp()
    ASP.prune_trained_model(model)
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    model = torch.ao.quantization.prepare_qat(model)
    with pytest.raises(gpumemd.Error, match="prune the model after that conversion"):
        model(example(model))
    ASP.prune_trained_model(model)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert (model[0].weight == 0).float().mean() == 0.5
