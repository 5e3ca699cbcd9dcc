"""Builds transformers' table of checkpoint conversions without compiling all of its patterns.

The table has about a thousand regular expressions, for every kind of model. Compiling them is most
of the time that mapping a model takes, and a model uses a few at most.
"""

import functools
import re
import types
from typing import Any


class _DeferredPattern:
    """transformers takes deep copies of the table's entries, which get ordinary patterns."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        self._compile = functools.partial(re.compile, *arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._compile, ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compile(), name)


@functools.cache
def build_table() -> None:
    """Does nothing if transformers has built it."""
    from transformers import conversion_mapping, core_model_loading  # noqa: PLC0415

    module: Any = core_model_loading
    module.re = types.SimpleNamespace(**vars(re) | {"compile": _DeferredPattern})
    try:
        conversion_mapping.get_checkpoint_conversion_mapping("")  # type: ignore[no-untyped-call, unused-ignore]
    finally:
        module.re = re
