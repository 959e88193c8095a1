"""The hyperparameters for fitting a tissue model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hyperparameters:
    method: str
    dictionary_size: int = 256
    pooling: str = "max"
    sparsity: float = 0.15  # lambda in |x - zD|^2 + lambda |z|
    seed: int = 0
    incoherence: str = "removal"  # or "penalty"; for patch-sparse
