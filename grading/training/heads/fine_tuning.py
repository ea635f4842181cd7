"""Gradient descent with early stopping on the validation loss."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from grading.arrays import Integers
from grading.bundles.manifest import Manifest
from grading.errors import UsageError
from grading.runtimes.networks.backbone import SHALLOW
from grading.runtimes.networks.tile_network import TileNetwork
from grading.training.datasets.dataset import NOT_POSITIVE, TileSample
from grading.training.datasets.workspace import Augment, Workspace
from grading.training.progress import Progress


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float = 1e-4
    halve_every_epochs: int = 20
    batch_tiles: int = 32
    weight_decay: float = 0.0
    early_stopping_epochs: int | None = None


FROM_PRETRAINED = Schedule(epochs=8, halve_every_epochs=3, early_stopping_epochs=3)
FROM_SCRATCH = Schedule(epochs=30, learning_rate=1e-3, halve_every_epochs=10, early_stopping_epochs=10)


def optimise_module(
    module: nn.Module,
    epoch_losses: Callable[[], Iterable[Tensor]],
    validation_loss: Callable[[], float],
    schedule: Schedule,
    progress: Progress | None = None,
) -> None:
    """Take an AdamW step for each loss from `epoch_losses`, then restore the weights of the best epoch."""
    optimiser = torch.optim.AdamW(
        module.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimiser, schedule.halve_every_epochs, 0.5)
    best_loss, best_epoch, best_state = math.inf, 0, None
    for epoch in (progress or Progress()).track(range(schedule.epochs), "Epochs"):
        module.train()
        for loss in epoch_losses():
            optimiser.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
        scheduler.step()
        module.eval()
        with torch.no_grad():
            epoch_loss = validation_loss()
        if epoch_loss < best_loss:
            best_loss, best_epoch, best_state = epoch_loss, epoch, copy.deepcopy(module.state_dict())
        elif schedule.early_stopping_epochs and epoch - best_epoch >= schedule.early_stopping_epochs:
            break
    if best_state is None:
        raise UsageError("Training diverged: the validation loss is not a number. Try another backbone.")
    module.load_state_dict(best_state)


def fine_tune(
    network: TileNetwork,
    training: TileSample,
    validation: TileSample,
    workspace: Workspace,
    augmentation: Augment | None = None,
) -> None:
    """Train the backbone and head of `network` together, in place."""
    schedule = FROM_SCRATCH if network.backbone.spec.name == SHALLOW else FROM_PRETRAINED
    network.to(workspace.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    loss = BalancedLoss(training.labels, workspace.manifest, workspace.device)
    use_mixed_precision = workspace.device.type == "cuda" and torch.cuda.is_bf16_supported(
        including_emulation=False
    )
    rng = np.random.default_rng(workspace.options.seed)

    def compute_losses(sample: TileSample, augment: Augment | None) -> Iterator[Tensor]:
        for pixels, labels in sample.iterate_batches(schedule.batch_tiles, rng):
            images = workspace.prepare_images(pixels, augment)
            with torch.autocast("cuda", torch.bfloat16) if use_mixed_precision else nullcontext():
                logits, _ = network(images)
            yield loss(logits.float(), torch.from_numpy(labels).to(workspace.device))

    optimise_module(
        network,
        lambda: compute_losses(training, augmentation),
        lambda: float(torch.stack(list(compute_losses(validation, None))).mean()),
        replace(schedule, epochs=workspace.options.epochs or schedule.epochs),
        workspace.progress,
    )


class BalancedLoss:
    """Class-balanced cross-entropy that accepts NOT_POSITIVE (any negative class) as a label."""

    def __init__(self, training_labels: Integers, manifest: Manifest, device: torch.device) -> None:
        class_count = len(manifest.classes)
        is_negative = ~np.isin(np.arange(class_count), manifest.positive_indices)
        # Indexed by label: NOT_POSITIVE and UNKNOWN, being -2 and -1, are the last two rows.
        allowed = np.vstack([np.eye(class_count, dtype=bool), is_negative, np.ones(class_count, bool)])
        class_fractions = allowed / allowed.sum(axis=1, keepdims=True)
        tile_counts = np.bincount(training_labels % len(allowed), minlength=len(allowed)) @ class_fractions
        weights = np.append(tile_counts.sum() / class_count / np.maximum(tile_counts, 1), (0, 0))
        weights[NOT_POSITIVE] = (
            tile_counts.sum() * is_negative.mean() / max(tile_counts[is_negative].sum(), 1)
        )
        self._excluded_classes = torch.tensor(~allowed, device=device)
        self._weights = torch.tensor(weights, dtype=torch.float32, device=device)

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = logits.logsumexp(1) - logits.masked_fill(self._excluded_classes[labels], -1e30).logsumexp(1)
        return (losses * self._weights[labels]).mean()
