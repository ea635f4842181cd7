"""Random, label-preserving tile transformations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

# Optical densities of haematoxylin, eosin and their complement (Ruifrok and Johnston 2001).
_STAINS = ((0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78))
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)

_BINOMIAL_KERNEL = (1.0, 4.0, 6.0, 4.0, 1.0)


@dataclass(frozen=True)
class Augmentation:
    """Each field is the maximum change in either direction. Tiles are always randomly flipped and rotated.

    The `repr` is a cache key and a random seed: renaming the class or a field changes trained models.
    """

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0  # as a fraction of 360 degrees
    stain: float = 0.0  # varies the concentration of each stain and, more weakly, its colour

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Augment each of `images` independently. The shape is (count, 3, side, side), and the range 0 to 1."""

        def draw_uniform(limit: float, *shape: int) -> Tensor:
            return ((torch.rand(len(images), *shape, generator=generator) * 2 - 1) * limit).to(images.device)

        for axis in (2, 3):
            images = torch.where(draw_uniform(1, 1, 1, 1) > 0, images.flip(axis), images)
        images = torch.where(draw_uniform(1, 1, 1, 1) > 0, images.transpose(2, 3), images)
        if self.stain:
            stains = images.new_tensor(_STAINS)
            concentrations = draw_uniform(self.stain, 3) * images.new_tensor((1, 1, 0.5)) + draw_uniform(
                0.8 * self.stain, 1
            )
            colours = stains + draw_uniform(0.16 * self.stain, 3, 3)
            mixing = (
                torch.tensor(_STAINS).inverse().to(images.device)
                @ concentrations.exp().diag_embed()
                @ colours
            )
            log_intensity = _transform_channels(images.clamp(min=1 / 255).log(), mixing) + draw_uniform(
                0.16 * self.stain, 3, 1, 1
            )
            images = log_intensity.exp().clamp(0, 1)
        if self.brightness or self.contrast or self.saturation:
            images = (images * (1 + draw_uniform(self.brightness, 1, 1, 1))).clamp(0, 1)
            images = images.lerp(
                _to_greyscale(images).mean((2, 3), keepdim=True), draw_uniform(self.contrast, 1, 1, 1)
            )
            images = images.lerp(_to_greyscale(images), draw_uniform(self.saturation, 1, 1, 1)).clamp(0, 1)
        if self.hue:
            # A rotation about the grey axis of the RGB cube.
            angle = draw_uniform(2 * math.pi * self.hue, 1, 1)
            cross = images.new_tensor(((0, 1, -1), (-1, 0, 1), (1, -1, 0))) / math.sqrt(3)
            rotation = (
                torch.eye(3, device=images.device) * angle.cos() + (1 - angle.cos()) / 3 + cross * angle.sin()
            )
            images = _transform_channels(images, rotation).clamp(0, 1)
        return images


def _transform_channels(images: Tensor, matrices: Tensor) -> Tensor:
    return torch.einsum("nchw,ncd->ndhw", images, matrices)


def _to_greyscale(images: Tensor) -> Tensor:
    return (images * images.new_tensor(_LUMA_WEIGHTS)[:, None, None]).sum(1, keepdim=True)


@dataclass(frozen=True)
class Style:
    """Simulates differences between labs: stain, focus and magnification.

    The `repr` is a cache key and a random seed: renaming the class or a field changes trained models.
    """

    colour: Augmentation = Augmentation(stain=0.35, brightness=0.1, contrast=0.25, saturation=0.3, hue=0.03)
    focus: float = (
        0.9  # the maximum interpolation weight towards (blur) or away from (sharpen) a blurred copy
    )
    zoom: float = 0.15

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        focus, zoom = (torch.rand(2, len(images), 1, 1, generator=generator) * 2 - 1).to(images.device)
        scaling = torch.eye(2, 3, device=images.device) * (1 + zoom * self.zoom)
        sampling_grid = functional.affine_grid(scaling, list(images.shape), align_corners=False)
        images = functional.grid_sample(images, sampling_grid, "bicubic", "reflection", align_corners=False)
        images = self.colour(images.clamp(0, 1), generator)
        kernel = images.new_tensor(_BINOMIAL_KERNEL) / sum(_BINOMIAL_KERNEL)
        padded = functional.pad(images, (2, 2, 2, 2), mode="reflect")
        blurred = functional.conv2d(padded, kernel.outer(kernel).expand(3, 1, 5, 5), groups=3)
        return images.lerp(blurred, focus[..., None] * self.focus).clamp(0, 1)
