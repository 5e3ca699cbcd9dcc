"""GPT-2 in plain PyTorch, for the example and the benchmarks."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 50257
POSITIONS = 1024


class Size(NamedTuple):
    layers: int
    width: int
    heads: int


SIZES = {"tiny": Size(2, 32, 2), "124M": Size(12, 768, 12), "large": Size(36, 1280, 20)}


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm = nn.LayerNorm(size.width)
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.attention_out = nn.Linear(size.width, size.width)
        self.mlp_norm = nn.LayerNorm(size.width)
        self.mlp_in = nn.Linear(size.width, 4 * size.width)
        self.mlp_out = nn.Linear(4 * size.width, size.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(
            *qkv.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh")
        return x + self.mlp_out(hidden)


class GPT2(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Embedding(POSITIONS, size.width)
        self.blocks = nn.Sequential(*[Block(size) for _ in range(size.layers)])
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                residual = name.endswith("_out.weight")
                nn.init.normal_(parameter, std=0.02 / (2 * size.layers if residual else 1) ** 0.5)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        """Of predicting each token of a row from those before it; in bf16 on a GPU."""
        with torch.autocast("cuda", torch.bfloat16, enabled=rows.is_cuda):
            logits = self(rows[:, :-1])
            return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": [p for p in self.parameters() if p.dim() == 2], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.dim() != 2], "weight_decay": 0.0},
        ]

    def prunable(self) -> list[torch.Tensor]:
        return [p for p in self.blocks.parameters() if p.dim() == 2]
