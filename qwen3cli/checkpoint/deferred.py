"""Weights that are computed from what is stored. They are made one at a time, so packing never holds them all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Deferred:
    shape: torch.Size
    compute: Callable[[], Tensor]  # in float32


Weights = dict[str, Tensor | Deferred]


def value_of(weight: Tensor | Deferred) -> Tensor:
    return weight.compute() if isinstance(weight, Deferred) else weight


class DeferredLinear(nn.Linear):
    """Computes its weight anew at each use."""

    def __init__(self, weight: Deferred, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self._deferred = weight
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._deferred.compute()


def materialize(model: nn.Module, device: str, dtype: torch.dtype) -> None:
    """Turn every weight into an ordinary parameter of this type, on this device."""
    for name, module in list(model.named_modules()):
        if isinstance(module, DeferredLinear):
            linear = nn.Linear(module.in_features, module.out_features, device="meta")
            linear.weight, linear.bias = nn.Parameter(module.weight.to(device, dtype), requires_grad=False), module.bias
            model.set_submodule(name, linear)
    model.to(device, dtype)
