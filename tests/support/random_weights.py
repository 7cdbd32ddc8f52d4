"""Seeded random tensors in the formats that published checkpoints use."""

import math

import torch

FP8_BLOCK = 128
MXFP4_GROUP = 32
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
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

    def embedding_and_final_norm(self, vocabulary: int, width: int, size: float) -> tuple[torch.Tensor, torch.Tensor]:
        """A large embedding on the odd channels only, and a norm that amplifies the even ones.

        Blocks then read mostly the embedding, so rounding does not snowball from layer to layer, while the head reads
        mostly what the blocks wrote, so their faults are not drowned.
        """
        embedding = self.normal(vocabulary, width, std=size * 2**0.5)
        embedding[:, ::2] = 0
        norm = self.norm(width)
        norm[::2] *= size
        return embedding.bfloat16(), norm

    def hyper_connection(self, prefix: str, hidden: int) -> dict[str, torch.Tensor]:
        """Widely spread logits keep Sinkhorn from converging, as in DeepSeek-V4."""
        return {
            prefix + "fn": self.matrix(24, 4 * hidden),
            prefix + "base": torch.cat([self.normal(8, std=1.5), self.normal(16, std=4)]),
            prefix + "scale": torch.tensor([0.9, 0.5, 1.5]),
        }

    def fp8(
        self, weight: torch.Tensor, power_of_two: bool, block: tuple[int, int] = (FP8_BLOCK, FP8_BLOCK)
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """E4M3 codes and F32 block scales. Headroom differs by block, so that a neighbour's scale is far off."""
        rows, columns = weight.shape
        blocks = (-(-rows // block[0]), -(-columns // block[1]))
        scales = weight.abs().max() / 448 * 2 ** self.uniform(*blocks, low=0, high=3)
        if power_of_two:
            scales = 2 ** scales.log2().ceil()
        return (weight / spread_block_scales(scales, weight.shape)).to(torch.float8_e4m3fn), scales

    def mxfp4(self, rows: int, columns: int, gain: float, outlier: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Packed E2M1 codes and E8M0 scales. With `outlier`, only every eighth row reads that channel."""
        words = torch.randint(-(2**63), 2**63 - 1, (rows, columns // 16), generator=self.generator)
        codes = words.view(torch.uint8)
        if outlier:
            codes[torch.arange(rows) % 8 != 0, OUTLIER_CHANNEL // 2] &= 0x0F if OUTLIER_CHANNEL % 2 else 0xF0
        # Drawing from three neighbouring exponents multiplies the mean square by (1/4 + 1 + 4) / 3.
        unit_gain = math.sqrt(E2M1_VALUES.square().mean() * 1.75 * columns)
        middle = 127 + round(math.log2(gain / unit_gain))
        shape = (rows, columns // MXFP4_GROUP)
        exponents = torch.randint(middle - 1, middle + 2, shape, generator=self.generator, dtype=torch.uint8)
        return codes.view(torch.int8), exponents.view(torch.float8_e8m0fnu)


def spread_block_scales(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Blocks of 128 may be cut short at the edges. Those of other sizes are whole."""
    for axis, (size, blocks) in enumerate(zip(shape, scales.shape, strict=True)):
        scales = scales.repeat_interleave(FP8_BLOCK if blocks == -(-size // FP8_BLOCK) else size // blocks, axis)
    return scales[: shape[0], : shape[1]]
