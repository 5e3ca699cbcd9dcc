"""What pruning did to each layer."""

from dataclasses import dataclass, field


@dataclass
class LayerReport:
    name: str
    shape: tuple[int, ...]
    pruned: bool = False
    # Why it is dense.
    reason: str = ""
    # Sums of absolute values: of the dense weight, of what stayed, and of what would have stayed
    # in the original order of channels.
    magnitude: float = 0.0
    kept: float = 0.0
    kept_unpermuted: float = 0.0
    permuted: bool = False
    # Why its input channels are in their original order.
    permutation_note: str = ""

    def describe(self) -> str:
        if not self.pruned:
            return f"dense: {self.reason}"
        if not self.magnitude:
            return "pruned"
        kept = f"pruned, kept {self.kept / self.magnitude:.2%}"
        if self.permuted:
            return f"{kept}, permuted from {self.kept_unpermuted / self.magnitude:.2%}"
        return f"{kept}, not permuted: {self.permutation_note}" if self.permutation_note else kept


@dataclass
class Report:
    """One row for each weight, by its name in the state_dict. Print it for a table."""

    layers: dict[str, LayerReport] = field(default_factory=dict)

    def _share(self, attribute: str) -> float:
        pruned = [layer for layer in self.layers.values() if layer.pruned]
        total = sum(layer.magnitude for layer in pruned)
        return float(sum(getattr(layer, attribute) for layer in pruned) / total) if total else 1.0

    @property
    def kept(self) -> float:
        """The share of the pruned layers' magnitude that stayed."""
        return self._share("kept")

    @property
    def kept_unpermuted(self) -> float:
        return self._share("kept_unpermuted")

    def summary(self) -> str:
        layers = self.layers.values()
        pruned = sum(layer.pruned for layer in layers)
        text = f"{pruned} of {len(layers)} weights are pruned"
        if any(layer.magnitude for layer in layers):
            text += f", and keep {self.kept:.2%} of their magnitude"
        if permuted := sum(layer.permuted for layer in layers):
            text += f" ({self.kept_unpermuted:.2%} before {permuted} were permuted)"
        return text

    def __str__(self) -> str:
        width = max(map(len, self.layers), default=0)
        rows = [
            f"{layer.name:<{width}}  {'x'.join(map(str, layer.shape)):<14}  {layer.describe()}"
            for layer in self.layers.values()
        ]
        return "\n".join([*rows, self.summary()])
