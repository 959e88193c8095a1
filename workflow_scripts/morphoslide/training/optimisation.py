"""The optimisers, learning rate schedule and training loop."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn
from tqdm import trange

from morphoslide.training.network import Network

WARM_UP_STEP_COUNT = 50


def train_network(
    network: Network,
    compute_batch_loss: Callable[[], torch.Tensor],
    step_count: int,
    learning_rate: float,
    auxiliary_parameters: Iterable[nn.Parameter] = (),
) -> None:
    """Train the hidden kernels of `network` with Muon, and the rest and `auxiliary_parameters` with Adam."""
    kernels = network.get_hidden_kernels()
    adam_parameters = [
        parameter for parameter in network.parameters() if all(parameter is not kernel for kernel in kernels)
    ]
    matrices = [_view_as_matrix(kernel.detach()) for kernel in kernels]

    def move_gradients_to_matrices() -> None:
        for matrix, kernel in zip(matrices, kernels, strict=True):
            assert kernel.grad is not None
            matrix.grad = _view_as_matrix(kernel.grad)
            kernel.grad = None

    optimisers = [
        torch.optim.Muon(matrices, learning_rate, weight_decay=0.03, momentum=0.9),
        torch.optim.Adam([*adam_parameters, *auxiliary_parameters], learning_rate / 4, fused=True),
    ]
    network.train()
    run_training_loop(optimisers, compute_batch_loss, step_count, move_gradients_to_matrices)


def run_training_loop(
    optimisers: Sequence[torch.optim.Optimizer],
    compute_batch_loss: Callable[[], torch.Tensor],
    step_count: int,
    before_step: Callable[[], object],
) -> None:
    """Step `optimisers` with linear warm-up and linear decay to zero. `before_step` follows each backward."""

    def compute_rate_factor(step: int) -> float:
        return min((step + 1) / WARM_UP_STEP_COUNT, 1 - step / step_count)

    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(optimiser, compute_rate_factor) for optimiser in optimisers
    ]
    for _ in trange(step_count, desc="Training", unit="step", mininterval=15):
        compute_batch_loss().backward()
        before_step()
        for optimiser, scheduler in zip(optimisers, schedulers, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            scheduler.step()


def _view_as_matrix(kernel: torch.Tensor) -> torch.Tensor:
    """Return a 2-D view of the channels-last `kernel`, since Muon accepts only matrices."""
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
