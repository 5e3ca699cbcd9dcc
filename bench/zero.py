"""DistributedFusedAdam on one rank, beside FusedAdam."""

import torch
from harness import Bench

from gpumemd.optimizers import DistributedFusedAdam, FusedAdam

REMAINDERS = {"store_params": False, "store_param_remainders": True}
# The model's dtype, and the options of FusedAdam and of DistributedFusedAdam.
CASES = {
    "fp32": (torch.float32, {}, {}),
    "fp32, clipping": (torch.float32, {"max_grad_norm": 1.0}, {"max_grad_norm": 1.0}),
    "bf16, fp32 masters": (torch.bfloat16, {"master_weights": True}, {}),
    "bf16, remainders": (torch.bfloat16, {"master_weights": True}, REMAINDERS),
}


def measure(bench: Bench) -> None:
    for name, (dtype, plain, sharded) in CASES.items():
        times, results = [], []
        for kind, options in ((FusedAdam, plain), (DistributedFusedAdam, sharded)):
            parameters = list(bench.model().to(dtype).parameters())
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            optimizer = kind(parameters, weight_decay=0.01, **options)
            in_a_row = (1, 10) if bench.device == "cuda" else (1,)
            times.append({calls: bench.time(optimizer.step, calls) for calls in in_a_row})
            results.append(parameters[0].detach().clone())
            del parameters, optimizer
        torch.testing.assert_close(*results)
        for calls, peer in times[0].items():
            label, ms = f"{name}, {calls} in a row", times[1][calls]
            bench.report(f"{label}: FusedAdam", peer, "ms")
            bench.report(f"{label}: DistributedFusedAdam", ms, "ms", f"{ms / peer - 1:+.1%}")


SECTIONS = {"zero": measure}
