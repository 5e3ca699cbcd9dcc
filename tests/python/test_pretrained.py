"""gpumemd.huggingface.from_pretrained, against transformers' own."""

import copy
import gc
import inspect
import io
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from node_harness import eventually
from safetensors.torch import load_file, save_file
from snapshot_jobs import control, pools
from torch.optim import swa_utils

import gpumemd
from gpumemd import _shared

transformers = pytest.importorskip("transformers")
from pretrained_models import CAUSAL, KINDS, Forks, logits, save_tiny, shared  # noqa: E402

from gpumemd._huggingface import warm_up  # noqa: E402

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.fixture(scope="module")
def forks():
    with Forks() as process:
        yield process


@pytest.fixture
def llama(tmp_path):
    return save_tiny("llama", tmp_path / "llama")


def ties(model):
    first = {}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first.setdefault(id(each), name) for name, each in named}


def assert_same(model, reference):
    assert (type(model), model.training) == (type(reference), reference.training)
    assert model.config.to_dict() == reference.config.to_dict()
    assert ties(model) == ties(reference)
    tensors = [dict([*m.named_parameters(), *m.named_buffers()]) for m in (model, reference)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0, check_stride=True)
    assert len({tuple(t.requires_grad for t in each.values()) for each in tensors}) == 1
    assert torch.equal(logits(model), logits(reference))


def check_loaded_and_mapped(model_class, name, device, **options):
    reference = model_class.from_pretrained(name, device_map=device, **options)
    loaded, mapped = (shared(name, device, model_class, **options) for _ in range(2))
    for model in loaded, mapped:
        assert_same(model, reference)
    assert [p.data_ptr() for p in loaded.parameters()] == [
        p.data_ptr() for p in mapped.parameters()
    ]
    (pool,) = pools().values()
    size = sum(each.nbytes for each in reference.parameters())
    assert size <= int(pool["sizeBytes"]) <= size + 3 * 2**20
    return mapped, reference


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, "auto") for kind in KINDS), ("mixtral", torch.bfloat16)]
)
def test_a_tiny_model_is_what_transformers_loads(tmp_path, device, kind, dtype):
    folder = save_tiny(kind, tmp_path / kind)
    models = check_loaded_and_mapped(KINDS[kind][0], folder, device, dtype=dtype)
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(tmp_path / name)
    saved = [load_file(tmp_path / name / "model.safetensors") for name in "ab"]
    torch.testing.assert_close(*saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "model_class"),
    [
        ("distilbert/distilgpt2", CAUSAL),
        ("HuggingFaceTB/SmolLM2-135M", CAUSAL),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_a_model_of_the_hub_is_what_transformers_loads(name, model_class):
    model, reference = check_loaded_and_mapped(model_class, name, "cpu")
    prompt = torch.arange(5, 9)[None]
    assert torch.equal(*(m.generate(prompt, max_new_tokens=3) for m in (model, reference)))


def test_a_tied_weight_that_is_stored_twice_takes_its_memory_once(tmp_path):
    folder = Path(save_tiny("llama", tmp_path, vocab_size=40_000))
    tensors = {k: t for path in folder.glob("model-*") for k, t in load_file(path).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    torch.save(tensors, folder / "pytorch_model.bin")
    check_loaded_and_mapped(CAUSAL, folder, "cpu", use_safetensors=False)


def test_a_new_head_is_each_callers_own_and_drawn_as_transformers_does(llama, device):
    kind, options = transformers.AutoModelForSequenceClassification, {"output_loading_info": True}
    for seed in 1, 2:
        torch.manual_seed(seed)
        reference, expected = kind.from_pretrained(
            llama, device_map=device, pad_token_id=0, **options
        )
        torch.manual_seed(seed)
        model, info = shared(llama, device, kind, pad_token_id=0, **options)
        assert info == expected
        assert_same(model, reference)
        model.score.weight.data.zero_()
    assert len(pools()) == 1


def test_a_weight_of_another_size_is_treated_as_transformers_does(tmp_path):
    folder, kind = save_tiny("resnet", tmp_path), KINDS["resnet"][0]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
            shared(folder, "cpu", kind, num_labels=5)
    model = shared(folder, "cpu", kind, num_labels=5, ignore_mismatched_sizes=True)
    assert logits(model.train()).shape == (2, 5)  # Batch norm writes to its buffers.


def test_the_files_the_dtype_and_the_options_choose_the_pool(llama, tmp_path):
    first = logits(shared(llama))
    os.symlink(llama, tmp_path / "link")
    shared(tmp_path / "link", attn_implementation="eager", use_cache=False, dtype=torch.float32)
    assert len(pools()) == 1
    assert shared(llama, dtype=torch.float16).dtype == torch.float16
    assert len(shared(llama, num_hidden_layers=1).model.layers) == 1
    assert len(pools()) == 3

    # The same file, size and time of modification, with other values.
    path = max(Path(llama).glob("model-*"))
    before, tensors = path.stat(), load_file(path)
    save_file({k: -t for k, t in tensors.items()}, tmp_path / "new", {"format": "pt"})
    path.write_bytes((tmp_path / "new").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert_same(model := shared(llama), CAUSAL.from_pretrained(llama))
    assert not torch.equal(logits(model), first)


def load_with_a_conversion(folder):
    from transformers import conversion_mapping, core_model_loading  # noqa: PLC0415

    results = []
    for dimensions in (0, 1), (1, 1):
        step = core_model_loading.Transpose(*dimensions)
        conversion = core_model_loading.WeightConverter("q_proj.weight", "q_proj.weight", [step])
        conversion_mapping.register_checkpoint_conversion_mapping("llama", [conversion], True)
        assert_same(model := shared(folder), CAUSAL.from_pretrained(folder))
        results.append(logits(model))
    return torch.equal(*results)


def test_a_conversion_that_a_script_registers_chooses_the_pool(forks, llama):
    shared(llama)
    assert forks.run(load_with_a_conversion, (llama,), (llama,)) == [False, False]
    assert len(pools()) == 3


def load_and_count_patterns(folder):
    from transformers import conversion_mapping as table  # noqa: PLC0415

    stock, compiled = re._compile, set()
    re._compile = lambda pattern, flags: compiled.add(pattern) or stock(pattern, flags)
    shared(folder)
    count = len(compiled)
    for kind, expected in table._build_checkpoint_conversion_mapping().items():
        patterns = [each.compiled_sources for each in table.get_checkpoint_conversion_mapping(kind)]
        assert patterns == [each.compiled_sources for each in expected]
    return count, len(compiled)


def test_the_patterns_of_other_models_conversions_are_compiled_on_demand(forks, llama):
    shared(llama)
    ((for_one_model, for_all),) = forks.run(load_and_count_patterns, (llama,))
    assert for_one_model < for_all / 5


def load_with_warm_up(folder, device):
    """On the CPU, the threads are started as if it were a GPU."""
    finished, problems = [], []

    def noted(part):
        def run(*arguments):
            part(*arguments)
            time.sleep(0.2)
            finished.append(part)

        return run

    parts = warm_up._PARTS
    warm_up._PARTS = [*map(noted, parts), lambda *_: 1 / 0]
    warm_up._log = type("Log", (), {"info": problems.append})
    if device == "cpu":
        warm_up._can_run_on = lambda _: True
        torch.cuda.current_stream = torch.cuda.set_stream = lambda _: None
    generator = torch.cuda if device != "cpu" else torch
    state, threads = generator.get_rng_state(), set(threading.enumerate())
    model = shared(folder, device, dtype=torch.bfloat16)
    assert set(finished) == set(parts)
    assert all(each.daemon for each in set(threading.enumerate()) - threads)
    shared(folder, device, dtype=torch.bfloat16)
    assert len(finished) == len(parts)
    assert ["division by zero" in each for each in problems] == [True]
    assert torch.equal(generator.get_rng_state(), state)
    return logits(model).tolist()


def load_without_gpumemd(folder, device):
    return logits(CAUSAL.from_pretrained(folder, device_map=device, dtype=torch.bfloat16)).tolist()


def test_the_warm_up_ends_with_the_first_load_and_changes_nothing(forks, llama, device):
    call = llama, device
    assert forks.run(load_with_warm_up, call) == forks.run(load_without_gpumemd, call)


def test_a_key_mapping_chooses_the_pool(llama):
    shared(llama)
    options = {"key_mapping": {r"layers\.0\.": "layers.9."}, "output_loading_info": True}
    assert shared(llama, **options)[1] == CAUSAL.from_pretrained(llama, **options)[1]


def test_an_adapters_folder_shares_its_base(llama, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(CAUSAL.from_pretrained(llama), config).save_pretrained(tmp_path / "lora")
    base, model = shared(llama), shared(tmp_path / "lora")
    assert torch.equal(logits(model), logits(CAUSAL.from_pretrained(tmp_path / "lora")))
    assert not torch.equal(logits(model), logits(base))
    assert model.lm_head.weight.data_ptr() == base.lm_head.weight.data_ptr()


def test_a_discarded_pool_is_loaded_again(llama):
    expected = logits(shared(llama))
    gc.collect()
    control("sleep", *pools(), "--discard")
    assert torch.equal(logits(shared(llama)), expected)


def test_an_idle_pool_expires(llama):
    model = shared(llama, ttl=0.1)
    time.sleep(0.7)
    assert len(pools()) == 1
    del model
    eventually(lambda: gc.collect() >= 0 and not pools())


def test_a_failed_load_leaves_no_pool(llama):
    os.truncate(max(Path(llama).glob("model-*")), 100)
    with pytest.raises(Exception, match="header"):
        shared(llama)
    assert not pools()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "auto"}, "takes no `device_map`"),
        ({"device": "meta"}, "cannot load on 'meta'"),
        ({"model_class": "llama"}, "is no model class"),
        ({"ttl": 0}, "must be positive"),
    ],
)
def test_what_cannot_be_shared_is_refused(llama, options, message):
    with pytest.raises(gpumemd.InvalidArgumentError, match=message):
        shared(llama, **options)


def serve(folder, device, marker=None, dies=False):
    """With a marker, the one that dies is sure to be the first loader."""
    if dies:
        create = gpumemd.Pool._get_or_create

        def die_midway(*arguments):
            next(iter(create(*arguments).values())).fill_(1)
            marker.touch()
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)

        gpumemd.Pool._get_or_create = die_midway
    elif marker is not None:
        eventually(marker.exists)
    logger = logging.getLogger("gpumemd")
    logger.addHandler(logging.StreamHandler(log := io.StringIO()))
    logger.setLevel(logging.INFO)
    result = logits(shared(folder, device)).tolist()
    return log.getvalue().splitlines()[-1].split()[0], result


@pytest.mark.parametrize("killed", [False, True], ids=["at once", "after a killed loader"])
def test_of_eight_processes_one_loads(forks, llama, device, tmp_path, killed):
    marker = tmp_path / "loading" if killed else None
    calls = [(llama, device, marker)] * 8 + [(llama, device, marker, True)] * killed
    answers = forks.run(serve, *calls)
    assert answers[8:] == [-signal.SIGKILL] * killed
    assert sorted(verb for verb, _ in answers[:8]) == ["loaded"] + ["mapped"] * 7
    expected = logits(CAUSAL.from_pretrained(llama, device_map=device)).tolist()
    assert all(result == expected for _, result in answers[:8])
    assert [(pool["version"], pool["segmentCount"]) for pool in pools().values()] == [("1", 1)]


def load_in_threads(folder):
    dtypes = [torch.float32, torch.bfloat16] * 4
    references = [CAUSAL.from_pretrained(folder, dtype=each) for each in dtypes]
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(len(dtypes)) as threads:
        models = list(threads.map(lambda dtype: shared(folder, dtype=dtype), dtypes))
    for model, reference in zip(models, references, strict=True):
        assert_same(model, reference)
    assert_same(CAUSAL.from_pretrained(folder), references[0])
    return torch.get_default_dtype(), gc.isenabled()


def test_threads_that_load_at_once_get_the_right_models(forks, llama):
    assert forks.run(load_in_threads, (llama,)) == [(torch.float32, True)]


def step_with(optimizer_class, **options):
    def train(model):
        optimizer = optimizer_class(model.parameters(), lr=0.1, **options)
        tokens = torch.arange(8, device=model.device)[None]

        def closure():
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            return loss

        if optimizer_class is torch.optim.LBFGS:
            return optimizer.step(closure)
        closure()
        return optimizer.step()

    return train


def merge_an_adapter(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    try:
        adapted.merge_adapter()
    finally:
        adapted.unload()


def add_in_place(model):
    model.lm_head.weight.data += 1


def add_to_a_row(model):
    with torch.no_grad():
        model.lm_head.weight[3] += 1


def average_in(model):
    weights = list(model.parameters())
    with torch.no_grad():
        torch._foreach_lerp_(weights, [torch.ones_like(each) for each in weights], 0.5)


def update_an_average(model):
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    other, averaged.module = averaged.module, model
    torch._foreach_mul_([each.data for each in other.parameters()], 2)
    averaged.n_averaged += 1
    averaged.update_parameters(other)


WRITES = {
    "AdamW": step_with(torch.optim.AdamW, fused=True),
    "SGD": step_with(torch.optim.SGD, foreach=True),
    "LBFGS": step_with(torch.optim.LBFGS, max_iter=1),
    "FusedAdam": step_with(gpumemd.optimizers.FusedAdam),
    "merge": merge_an_adapter,
    "foreach": average_in,
    "average": update_an_average,
    "data": add_in_place,
    "mT": lambda model: model.lm_head.weight.data.mT.movedim(0, 1).ravel().zero_(),
    "row": add_to_a_row,
    "view": lambda model: model.lm_head.weight.detach().T[0].view(-1).zero_(),
    "rows": lambda model: [row.unsqueeze(0).zero_() for row in model.lm_head.weight.data],
    "init": lambda model: torch.nn.init.xavier_uniform_(model.lm_head.weight),
    "state_dict": lambda model: model.state_dict()["lm_head.weight"].mul_(2),
    "load_state_dict": lambda model: model.load_state_dict(
        {name: each + 1 for name, each in model.state_dict().items()}
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_raises_until_the_model_is_unshared(llama, device, write):
    model, other = shared(llama, device), shared(llama, device)
    before = logits(other)
    with pytest.raises(RuntimeError, match=r"other processes share.*gpumemd\.unshare\(model\)"):
        write(model)
    assert torch.equal(logits(model), before)
    weights = list(model.parameters())
    assert gpumemd.unshare(model) is model
    assert [(id(p), type(p)) for p in model.parameters()] == [
        (id(p), torch.nn.Parameter) for p in weights
    ]
    write(model)
    assert not torch.equal(logits(model), before)
    assert torch.equal(logits(other), before)


def test_a_model_loads_a_checkpoint_of_its_own_and_stays_shared(llama, device):
    model = shared(llama, device)
    address = model.lm_head.weight.data_ptr()
    model.load_state_dict({name: each.cpu().clone() for name, each in model.state_dict().items()})
    assert model.lm_head.weight.data_ptr() == address


def adapt(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


MERGE_REFUSAL = r"q_proj.weight.*; call gpumemd\.unshare"


def merge_at_the_second_try(model):
    adapted = adapt(model)
    if _shared.source_of(model.lm_head.weight):
        with pytest.raises(gpumemd.Error, match=MERGE_REFUSAL):
            adapted.merge_and_unload()
    return gpumemd.unshare(adapted).merge_and_unload()


def merge_safely(model):
    adapted = adapt(model)
    if _shared.source_of(model.lm_head.weight):
        # Older versions of peft give each weight new memory, which writes to nothing shared.
        if "weight.data.copy_(" not in inspect.getsource(type(first_adapter(adapted)).merge):
            return gpumemd.unshare(adapted.merge_and_unload(safe_merge=True))
        with pytest.raises(gpumemd.Error, match=MERGE_REFUSAL):
            adapted.merge_and_unload(safe_merge=True)
    return gpumemd.unshare(adapted).merge_and_unload(safe_merge=True)


def first_adapter(model):
    return next(module for module in model.modules() if hasattr(module, "lora_A"))


def train_new_tokens(model):
    model.resize_token_embeddings(100)
    adapted = adapt(model, modules_to_save=["embed_tokens"])
    step_with(torch.optim.AdamW)(adapted)
    return adapted


def train_a_copy(model):
    step_with(torch.optim.SGD)(model := copy.deepcopy(model))
    return model


# Each with whether the last weight is still shared afterwards.
USES = {
    "merge": (merge_at_the_second_try, False),
    "safe merge": (merge_safely, False),
    "new tokens": (train_new_tokens, True),
    "half": (lambda model: model.half(), False),
    "to": (lambda model: model.to(model.device, torch.float32), True),
    "deepcopy": (train_a_copy, True),
}


@pytest.mark.parametrize(("use", "stays_shared"), USES.values(), ids=USES)
def test_a_script_ends_as_with_a_model_of_its_own(llama, device, use, stays_shared):
    results = []
    for model in CAUSAL.from_pretrained(llama, device_map=device), shared(llama, device):
        torch.manual_seed(0)
        results.append(logits(use(model)))
    assert torch.equal(*results)
    assert bool(_shared.source_of(model.model.norm.weight)) == stays_shared


def test_a_parameter_that_is_made_of_a_shared_one_is_shared(llama):
    weight = shared(llama).lm_head.weight
    made = torch.nn.Parameter(weight, requires_grad=False)
    assert isinstance(made, torch.nn.Parameter)
    assert (made.data_ptr(), made.requires_grad) == (weight.data_ptr(), False)
    with pytest.raises(gpumemd.Error, match="unshare"):
        made.zero_()


def prune(folder):
    layers = shared(folder).model.layers[0].mlp
    with pytest.raises(gpumemd.Error, match="unshare"):
        gpumemd.sparsity.ASP.prune_trained_model(layers, torch.optim.SGD(layers.parameters()))


def test_pruning_raises(forks, llama):
    assert forks.run(prune, (llama,)) == [None]


def test_copies_and_conversions_are_plain_and_private(llama):
    model = shared(llama)
    before, file = logits(model), io.BytesIO()
    torch.save([model.state_dict(), model.lm_head.weight], file)
    state, weight = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    copies = [copy.deepcopy(model), shared(llama).double()]
    tensors = [*copy.deepcopy(model.state_dict()).values(), *state.values(), weight]
    for each in (*tensors, *(p for other in copies for p in other.parameters())):
        assert type(each) in (torch.Tensor, torch.nn.Parameter)
        each.data.zero_()
    assert torch.equal(logits(model), before)


def test_a_shared_model_compiles_into_one_graph(tmp_path):
    model = shared(save_tiny("mixtral", tmp_path, num_hidden_layers=1))
    weight = model.lm_head.weight
    tokens = torch.arange(8)[None]

    def forward(tokens):
        return model(tokens, use_cache=False).logits @ weight.t()[:4].T.detach()

    with torch.no_grad():
        compiled = torch.compile(forward, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(tokens), forward(tokens))


def test_the_example_loads_once_and_every_process_agrees(llama, device):
    example = Path(__file__).parents[2] / "examples" / "share_weights.py"
    command = [sys.executable, example, "--model", llama, "--processes", "2", "--device", device]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [done.stderr.count(f"gpumemd: {verb} ") for verb in ("loaded", "mapped")] == [1, 1]
    token = CAUSAL.from_pretrained(llama)(torch.arange(8)[None]).logits[0, -1].argmax().item()
    assert [int(line.split()[-1]) for line in done.stdout.splitlines()] == [token] * 2
