"""Seeded random tensors in the formats that published checkpoints use."""

import torch

FP8_BLOCK = 128
MXFP4_GROUP = 32
OUTLIER_CHANNEL = 37
OUTLIER_GAIN = 100


class RandomWeights:
    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator) * std

    def uniform(self, *shape: int, low: float, high: float) -> torch.Tensor:
        return low + (high - low) * torch.rand(shape, generator=self.generator)

    def norm(self, width: int, gain: float = 1.0, outlier: bool = False) -> torch.Tensor:
        """A norm's BF16 weight. With `outlier`, one channel of its output is a hundred times the rest."""
        weight = self.uniform(width, low=0.6, high=1.4) * gain
        if outlier:
            weight[OUTLIER_CHANNEL] = OUTLIER_GAIN * gain
        return weight.bfloat16()

    def matrix(self, rows: int, columns: int, gain: float = 1.0, outlier: bool = False) -> torch.Tensor:
        """Maps inputs of size 1 to outputs of size `gain`. With `outlier`, that channel does not drown the others."""
        weight = self.normal(rows, columns, std=gain / columns**0.5)
        if outlier:
            weight[:, OUTLIER_CHANNEL] /= OUTLIER_GAIN
        return weight

    def fp8(self, weight: torch.Tensor, power_of_two: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """E4M3 codes and F32 block scales. Headroom differs by block, so that a neighbour's scale is far off."""
        rows, columns = weight.shape
        blocks = (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
        scales = weight.abs().max() / 448 * 2 ** self.uniform(*blocks, low=0, high=3)
        if power_of_two:
            scales = 2 ** scales.log2().ceil()
        return (weight / spread_block_scales(scales, weight.shape)).to(torch.float8_e4m3fn), scales


def spread_block_scales(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)[: shape[0], : shape[1]]
