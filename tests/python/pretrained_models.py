"""Tiny random checkpoints, and processes that have transformers imported already."""

import multiprocessing
import os
import traceback

import torch
import transformers
from processes import Process

import gpumemd.huggingface

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = SMALL | {"vocab_size": 96, "num_key_value_heads": 2}
CAUSAL, IMAGES = transformers.AutoModelForCausalLM, transformers.AutoModelForImageClassification
KINDS = {
    "llama": (CAUSAL, TEXT | {"tie_word_embeddings": True}),
    # transformers merges the experts' weights as it loads them.
    "mixtral": (CAUSAL, TEXT | {"num_local_experts": 4}),
    "vit": (IMAGES, SMALL | {"image_size": 16, "patch_size": 8}),
    "resnet": (IMAGES, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}


def save_tiny(kind, folder, seed=0, **settings):
    auto, usual = KINDS[kind]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **usual | settings)
    auto.from_config(config).save_pretrained(folder, max_shard_size="60KB")
    return str(folder)


def shared(folder, device="cpu", model_class=CAUSAL, **options):
    return gpumemd.huggingface.from_pretrained(model_class, folder, device=device, **options)


def logits(model):
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16, generator=generator).to(model.dtype)}
    else:
        inputs = {"input_ids": torch.randint(90, (2, 9), generator=generator)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model(**{k: v.to(model.device) for k, v in inputs.items()}).logits.cpu()


def _child(pipe, function, arguments):
    try:
        pipe.send((None, function(*arguments)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def _serve(pipe):
    context = multiprocessing.get_context("fork")
    transformers.LlamaForCausalLM  # noqa: B018
    while True:
        environment, function, calls = pipe.recv()
        os.environ.update(environment)
        children = []
        for arguments in calls:
            ours, theirs = context.Pipe()
            child = context.Process(target=_child, args=(theirs, function, arguments))
            child.start()
            theirs.close()
            children.append((ours, child))
        answers = []
        for ours, child in children:
            try:
                answers.append(ours.recv())
            except EOFError:
                child.join()
                answers.append((None, child.exitcode))
        for _, child in children:
            child.join()
        pipe.send(answers)


class Forks(Process):
    def __init__(self):
        super().__init__(_serve)

    def run(self, function, *calls):
        """Runs all calls at once, each in a new process. One that dies gives its exit code."""
        self.send((dict(os.environ), function, calls))
        answers = self.receive()
        failures = [failure for failure, _ in answers if failure]
        assert not failures, "\n".join(failures)
        return [result for _, result in answers]
