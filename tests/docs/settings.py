"""What the manual's snippets take for granted, and what must hold after them.

The keys are blocks' names: the page, the nearest heading's anchor, and the language.
"""

PYTHON = """
import os, torch, gpumemd

torch.manual_seed(0)
layers = torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 8)
model = torch.nn.Sequential(*layers)
optimizer = gpumemd.optimizers.FusedAdam(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
data = torch.utils.data.TensorDataset(torch.randn(32, 16), torch.randn(32, 8))
loader = torch.utils.data.DataLoader(data, batch_size=8)
criterion = torch.nn.MSELoss()
total = steps = 6
config = {"device": "cpu"}
untrained = model[0].weight.detach().clone()

def loss(model, batch):
    return criterion(model(batch[0]), batch[1])

def evaluate(model):
    return loss(model, data.tensors).item()

def train(model, optimizer):
    loss(model, data.tensors).backward()
    optimizer.step()
"""
TRAINED = "assert not torch.equal(model[0].weight.cpu(), untrained)"
LEAVE_A_JOB = """
with gpumemd.resume("gpt", model, optimizer) as run:
    train(model, optimizer)
    run.commit()
trained = model[0].weight.detach().clone()
"""
SAVE_A_FOLDER = """
import safetensors.torch

os.mkdir("llama")
safetensors.torch.save_file(model.state_dict(), "llama/model.safetensors")
"""
TRANSFORMERS = """
import transformers

class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = model

    def forward(self, x, labels):
        return {"loss": loss(self.layers, (x, labels))}

arguments = transformers.TrainingArguments("out", max_steps=3, use_cpu=True, report_to=[])
rows = [{"x": x, "labels": y} for x, y in data]
trainer = transformers.Trainer(Regression(), arguments, train_dataset=rows)
"""

# Python that runs before a block, and after it. A shell block gets these too.
AROUND = {
    "architecture.md#sharing python": (
        'torch.save(torch.ones(1024, 1024), "weight.pt")',
        'assert pool.read_only and (pool.tensor("weight") == 1).all()',
    ),
    "batch-norm.md#synchronised-batch-norm python": (
        "",
        "assert isinstance(model[1], gpumemd.parallel.SyncBatchNorm)",
    ),
    "collectives.md#collectives-and-gradient-averaging python": ("", TRAINED),
    "configuration.md#configuration sh": (
        'shell("gpumemctl down; echo host_budget = 4194304 >gpumemd.toml")',
        'assert "4 MiB" in shell("gpumemctl status")',
    ),
    "configuration.md#reloading sh": (
        'shell("echo host_budget = 4194304 >a.toml; gpumemctl up --takeover --config a.toml")',
        'shell("until gpumemctl events | grep CONFIG_RELOADED; do sleep 0.01; done")',
    ),
    "models.md#shared-models python": (
        'from pretrained_models import save_tiny\nsave_tiny("llama", "llama")',
        'assert "huggingface/llama-" in shell("gpumemctl pools")',
    ),
    "models.md#loading-files sh": (SAVE_A_FOLDER, 'assert "llama" in shell("gpumemctl pools")'),
    "models.md#loading-files python": (
        SAVE_A_FOLDER,
        'assert model[0].weight.data_ptr() == tensors["0.weight"].data_ptr()',
    ),
    "muon.md#muon python": (
        "model.blocks = model[:2]",
        "del model.blocks\ntrain(model, optimizer)\n" + TRAINED,
    ),
    "optimizers.md#compact-state python": (
        "",
        "model(data.tensors[0].bfloat16()).sum().backward()\noptimizer.step()\n"
        'assert "exp_avg_codes" in optimizer.state[model[0].weight]',
    ),
    "optimizers.md#get-started python": ("", "assert loss < 0.1"),
    "optimizers.md#loss-scaling python": ("", TRAINED),
    "registration.md#registration-and-pytorchs-allocator python": (
        'os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")\n'
        'os.environ["LOCAL_RANK"] = "0"',
        "assert values.mean() == 1 and pool.statistics().allocated_bytes >= values.nbytes",
    ),
    "resume.md#resume python": ("", TRAINED),
    "resume-start.md#checkpoints-of-your-own python": (
        "",
        f'{TRAINED} and ";gpt\\n" in torch.load("checkpoint.pt")["lineage"]',
    ),
    "resume-trainers.md#gpumemdtrainer python": ("", TRAINED),
    "resume-trainers.md#lightning python": ("", TRAINED),
    "resume-trainers.md#accelerate python": ("", TRAINED),
    "resume-transformers.md#attaching-a-trainer python": (TRANSFORMERS, TRAINED),
    "snapshots.md#snapshots python": ("", 'assert os.path.exists("gpt-final.safetensors")'),
    "snapshots.md#snapshots sh": (
        LEAVE_A_JOB,
        'assert "gpt.restored" in shell("gpumemctl pools")',
    ),
    "snapshots.md#a-copy-of-the-weights python": (
        LEAVE_A_JOB + "model[0].reset_parameters()",
        "assert step == 1 and torch.equal(model[0].weight, trained)",
    ),
    "snapshots.md#by-grpc sh": (
        'open("a.toml", "w").write(f"tenants.lab.users = [{os.getuid()}]")\n'
        'shell("gpumemctl up --takeover --config a.toml")' + LEAVE_A_JOB,
        'assert os.path.exists("gpt.safetensors")',
    ),
    "sparsity.md#24-sparsity python": (
        "",
        'assert (model[0].weight == 0).sum() == 128 and os.path.exists("pruned.safetensors")',
    ),
    "trainer.md#trainer python": ("", f'{TRAINED} and os.path.exists("checkpoint.pt")'),
    "zero.md#distributedfusedadam-zero-2 python": ("", TRAINED),
}

# Blocks that start Ray.
SLOW = {"trainer.md#ray python"}

# C++ fragments become the bodies of functions, between these two.
FRAGMENT_HEADER = """
#include <cmath>
#include <iostream>
#include <vector>

#include "gpumemd/distributed_fused_adam.h"
#include "gpumemd/sync_batch_norm.h"
#include "platform/status_macros.h"

using namespace gpumemd;

absl::Status Near(float found, float expected) {
  return std::abs(found - expected) < 1e-4 ? absl::OkStatus() : absl::UnknownError("wrong result");
}

absl::Status Fragment() {
  ASSIGN_OR_RETURN(Communicator communicator, Communicator::Alone(Device::Host()));
  Stream stream = nullptr;
"""
FRAGMENT_FOOTER = """
}

int main() {
  const absl::Status status = Fragment();
  std::cerr << status;
  return !status.ok();
}
"""
AROUND_FRAGMENT = {
    "batch-norm.md#c-and-c cpp": (
        "const int64_t n = 2, c = 1, h = 1, w = 1;"
        "float x[] = {1, 5}, y[2], dy[] = {1, 1}, dx[] = {9, 9}, saved[3];"
        "alignas(16) static char workspace[1 << 20];",
        "RETURN_IF_ERROR(Near(y[0], -1)); return Near(dx[0], 0);",
    ),
    "zero.md#c-and-c cpp": (
        "float weight = 1, slope = 1;"
        "const ShardedParameter parameters[] = {{.size = 1, .weight = &weight}};"
        "const LocalGradient gradients[] = {{.data = &slope}};"
        "const GroupOptions groups[] = {{.learning_rate = 0.1}};",
        "return Near(weight, 0.9);",
    ),
}
