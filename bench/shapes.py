"""The shapes of some models' parameters. They are smaller on the host, and tiny with --small."""

import torch
from harness import GPT2, SIZES, Bench

Shapes = list[tuple[int, ...]]


def gpt2(size: str, blocks_only: bool = False) -> Shapes:
    with torch.device("meta"):
        model = GPT2(SIZES[size])
    return [tuple(p.shape) for p in (model.prunable() if blocks_only else model.parameters())]


def blocks(layers: int, width: int) -> Shapes:
    """Of GPT-2's design, at any size."""
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return layers * [*matrices, *[matrix[:1] for matrix in matrices], *4 * [(width,)]]


def llama_8b(layers: int) -> Shapes:
    """The matrices of that many of its 32 layers."""
    attention = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096)]
    return layers * [*attention, (14336, 4096), (14336, 4096), (4096, 14336)]


def lora(bench: Bench, rank: int = 16) -> Shapes:
    """The 448 matrices of adapters on every layer of Llama 8B."""
    shrink = 256 if bench.small else 1
    return [
        shape
        for rows, columns in llama_8b(32)
        for shape in ((rank, columns // shrink), (rows // shrink, rank))
    ]


def resnet50(width: int = 64) -> Shapes:
    shapes: Shapes = []

    def convolution(outputs: int, inputs: int, side: int) -> None:
        shapes.extend([(outputs, inputs, side, side), (outputs,), (outputs,)])

    convolution(width, 3, 7)
    channels = width
    for stage, count in enumerate((3, 4, 6, 3)):
        narrow = width << stage
        for block in range(count):
            convolution(narrow, channels, 1)
            convolution(narrow, narrow, 3)
            convolution(4 * narrow, narrow, 1)
            if block == 0:
                convolution(4 * narrow, channels, 1)
            channels = 4 * narrow
    return [*shapes, (1000, channels), (1000,)]


def experts(layers: int, count: int, width: int) -> Shapes:
    """A mixture of experts, with three matrices for each expert."""
    hidden = 3 * width // 8
    expert = [(hidden, width), (hidden, width), (width, hidden)]
    shared = [(3 * width, width), (width, width), (count, width), (width,), (width,)]
    return layers * [*shared, *count * expert]


def others(bench: Bench, shrink: int) -> dict[str, Shapes]:
    """Models that no kernel was tuned to. The two large ones are `shrink` times narrower."""
    narrower = f", {shrink} times narrower" if shrink > 1 else ""
    return {
        f"ResNet-50{narrower}": resnet50(64 // shrink),
        f"32 experts{narrower}": experts(4 if bench.full_size else 1, 32, 2048 // shrink),
        "A small transformer": blocks(1, 16) if bench.small else blocks(5, 128),
    }
