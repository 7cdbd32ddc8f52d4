"""Turns a BF16 checkpoint into each safetensors format."""

import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from support.checkpoint import Checkpoint, Tensors
from support.gqa_checkpoints import FP8_CONFIG
from support.random_weights import E2M1_VALUES, OUTLIER_CHANNEL, OUTLIER_GAIN, RandomWeights

# Patterns of module names.
ROUTED = r"\.experts\."
PROJECTIONS = r"(?<!eh)(?<!weights)_proj(_with_mqa|_qkv|_z|_qkvz)?$|\.w(\d|q_b|k)$"

Quantiser = Callable[[str, torch.Tensor], tuple[Tensors, torch.Tensor | None]]


def without_outliers(checkpoint: Checkpoint) -> Checkpoint:
    """Four bits cannot hold the small weights that go with them."""
    tensors = dict(checkpoint.tensors)
    for name, weight in checkpoint.tensors.items():
        if name.endswith("norm.weight") and weight.max() >= OUTLIER_GAIN:
            tensors[name] = weight.index_fill(0, torch.tensor(OUTLIER_CHANNEL), 1)
    return replace(checkpoint, tensors=tensors)


def matrices(checkpoint: Checkpoint, modules: str) -> Tensors:
    named = {name.removesuffix(".weight"): tensor for name, tensor in checkpoint.tensors.items()}
    return {name: tensor for name, tensor in named.items() if re.search(modules, name) and tensor.dim() == 2}


def _quantise(checkpoint: Checkpoint, quantiser: Quantiser, modules: str = PROJECTIONS) -> Checkpoint:
    """The quantiser gives tensors by their endings, and their values unless the oracle decodes them itself."""
    tensors, exact = dict(checkpoint.tensors), dict(checkpoint.exact)
    for module, weight in matrices(checkpoint, modules).items():
        stored, values = quantiser(module, weight.float())
        tensors |= {f"{module}.{ending}": tensor for ending, tensor in stored.items()}
        if values is not None:
            exact[module + ".weight"] = values
    return replace(checkpoint, tensors=tensors, exact=exact)


def fp8_blocks(checkpoint: Checkpoint, modules: str = PROJECTIONS) -> Checkpoint:
    random = RandomWeights(1)

    def quantise(_module: str, weight: torch.Tensor) -> tuple[Tensors, None]:
        return dict(zip(("weight", "weight_scale_inv"), random.fp8(weight, power_of_two=False), strict=True)), None

    config = checkpoint.config | {"quantization_config": FP8_CONFIG}
    return replace(_quantise(checkpoint, quantise, modules), config=config)


def fp8_rows(checkpoint: Checkpoint) -> Checkpoint:
    random = RandomWeights(1)

    def quantise(_module: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        scales = weight.abs().amax(1, keepdim=True) / 448 * random.uniform(len(weight), 1, low=1, high=4)
        codes = (weight / scales).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales

    group = {"weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}}
    section = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}
    return replace(_quantise(checkpoint, quantise), config=checkpoint.config | {"quantization_config": section})


def modelopt_nvfp4(checkpoint: Checkpoint, modules: str = PROJECTIONS) -> Checkpoint:
    """Global scales differ between experts, and up's is well above gate's."""
    random = RandomWeights(1)

    def quantise(module: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        headroom = random.uniform(low=1, high=2) * (3 if module.endswith("up_proj") else 1)
        whole = weight.abs().max() / (6 * 448) * headroom
        groups = weight.unflatten(1, (-1, 16))
        scales = (groups.abs().amax(-1) / 6 / whole).to(torch.float8_e4m3fn)
        unit = scales.float()[..., None] * whole
        sizes = torch.bucketize(groups.abs() / unit, (E2M1_VALUES[1:] + E2M1_VALUES[:-1]) / 2)
        codes = (sizes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
        stored = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": whole}
        return stored | {"input_scale": torch.tensor(0.01)}, (E2M1_VALUES[sizes] * groups.sign() * unit).flatten(1)

    section = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    files = {"hf_quant_config.json": json.dumps({"producer": {"name": "modelopt"}, "quantization": section}).encode()}
    return replace(_quantise(without_outliers(checkpoint), quantise, modules), files=files, integer_weights=modules)


def as_modelopt_fp8_rows(checkpoint: Checkpoint) -> Checkpoint:
    """The result of fp8_rows() as ModelOpt exports it, with scales of one dimension."""
    tensors = {name: t.flatten() if name.endswith("weight_scale") else t for name, t in checkpoint.tensors.items()}
    section = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": ["lm_head"]}
    return replace(checkpoint, tensors=tensors, config=checkpoint.config | {"quantization_config": section})


def with_nvfp4_experts(checkpoint: Checkpoint) -> Checkpoint:
    """DeepSeek-V4 as ModelOpt exports it: the main layers' experts are NVFP4, and the rest stays FP8 and MXFP4.

    Each power of two of MXFP4 is split into a block scale and a global one, so no value changes.
    """
    tensors, layers = dict(checkpoint.tensors), {}
    for name in checkpoint.tensors:
        if found := re.fullmatch(r"((layers\.\d+\.ffn\.experts)\.\d+\.w\d)\.scale", name):
            module, scales = found[1], tensors.pop(name).float().repeat_interleave(2, dim=1)
            whole = scales.max() / 256
            tensors[module + ".weight"] = tensors[module + ".weight"].view(torch.uint8)
            tensors[module + ".weight_scale"] = (scales / whole).to(torch.float8_e4m3fn)
            tensors |= {module + ".weight_scale_2": whole, module + ".input_scale": torch.tensor(0.01)}
            layers[found[2]] = {"quant_algo": "NVFP4", "group_size": 16}
    mixed = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None, "group_size": 16, "quantized_layers": layers}
    producer, others = {"producer": {"name": "modelopt"}}, ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]
    section = (
        checkpoint.config["quantization_config"] | mixed | producer | {"moe_quant_algo": "NVFP4", "ignore": others}
    )
    own_file = json.dumps(producer | {"quantization": mixed | {"exclude_modules": others}}).encode()
    config = checkpoint.config | {"quantization_config": section}
    files = checkpoint.files | {"hf_quant_config.json": own_file}
    return replace(checkpoint, config=config, tensors=tensors, files=files)


def by_compressed_tensors(checkpoint: Checkpoint, preset: str, modules: str, **weights: Any) -> Checkpoint:
    """That package quantises and packs the matrices, writes the config, and unpacks them again for the oracle."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    checkpoint = without_outliers(checkpoint)
    originals = matrices(checkpoint, modules)
    model = torch.nn.Sequential(*(torch.nn.Linear(*w.T.shape, bias=False, dtype=w.dtype) for w in originals.values()))
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"group_0": scheme}))
    for layer, weight in zip(model.requires_grad_(False), originals.values(), strict=True):
        layer.weight.copy_(weight)
        whole = None
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
            layer.input_global_scale.fill_(100)
        low, high = weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
        layer.weight_scale.copy_(calculate_qparams(low, high, scheme.weights, whole)[0])

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: t for name, t in checkpoint.tensors.items() if name.removesuffix(".weight") not in originals}
    for module, layer in zip(originals, model, strict=True):
        tensors |= {f"{module}.{ending}": tensor.clone() for ending, tensor in layer.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(checkpoint.config))
        compressor.update_config(folder)
        config = json.loads((Path(folder) / "config.json").read_text())
    compressor.decompress_model(model)
    exact = {module + ".weight": layer.weight.float() for module, layer in zip(originals, model, strict=True)}
    return Checkpoint(config, tensors, exact, integer_weights=modules)
