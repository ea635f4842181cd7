"""Fits a head to precomputed features."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from grading.arrays import Floats, Integers
from grading.runtimes.networks.tile_network import LinearHead
from grading.training.datasets.workspace import Workspace
from grading.training.heads.fine_tuning import BalancedLoss, Schedule, optimise_module


@dataclass(frozen=True)
class TileExamples:
    features: Floats
    labels: Integers

    def to_tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.features).to(device), torch.from_numpy(self.labels).to(device)


def fit_logistic(examples: TileExamples, penalty: float, workspace: Workspace) -> LinearHead:
    """Fit a logistic regression that minimises the mean loss plus `penalty` / 2 times the squared weights."""
    features, labels = examples.to_tensors(workspace.device)
    head = LinearHead(features.shape[1], len(workspace.manifest.classes)).to(workspace.device)
    head.fit_standardisation(features)
    standardised = (features - head.mean).mul_(head.scale)
    loss = BalancedLoss(examples.labels, workspace.manifest, workspace.device)
    weight, bias = map(torch.nn.init.zeros_, head.parameters())
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=200, tolerance_change=1e-6, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_objective() -> Tensor:
        solver.zero_grad()
        value = loss(head.layers(standardised), labels) + penalty / 2 * weight.square().sum()
        value.backward()  # type: ignore[no-untyped-call]
        return value.detach()

    solver.step(compute_objective)  # type: ignore[no-untyped-call]
    return head.eval()


def fit_by_epochs(
    examples: TileExamples, validation: TileExamples, schedule: Schedule, workspace: Workspace
) -> LinearHead:
    """Fit a linear layer to unstandardised features with mini-batch gradient descent, as in Rai et al."""
    features, labels = examples.to_tensors(workspace.device)
    validation_features, validation_labels = validation.to_tensors(workspace.device)
    head = LinearHead(features.shape[1], len(workspace.manifest.classes)).to(workspace.device)
    loss = BalancedLoss(examples.labels, workspace.manifest, workspace.device)

    def compute_losses() -> Iterator[Tensor]:
        for batch in torch.split(
            torch.randperm(len(labels), generator=workspace.generator), schedule.batch_tiles
        ):
            yield loss(head(features[batch]), labels[batch])

    optimise_module(
        head, compute_losses, lambda: float(loss(head(validation_features), validation_labels)), schedule
    )
    return head
