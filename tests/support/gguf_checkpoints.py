"""Small GGUF files, laid out by llama.cpp's converter and filled with random blocks that the gguf package decodes.

The converter is given matrices that hold their elements' serial numbers. Wherever it moves them, each random weight
then finds its way back to the published tensor, for the oracle.
"""

import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from support.checkpoint import Checkpoint
from support.llama_cpp import converter, gguf
from support.quantisers import ROUTED, without_outliers

FOLDER = "gguf"
WIDE_TYPES = "Q4_K Q6_K IQ2_XXS Q5_K IQ3_XXS Q2_K IQ4_XS IQ2_S Q3_K IQ1_M IQ3_S IQ2_XS IQ1_S"
NARROW_TYPES = "Q8_0 Q5_0 MXFP4 Q4_1 IQ4_NL Q4_0 Q5_1 F16"
EVERY_TYPE = f"{WIDE_TYPES} {NARROW_TYPES}"
# What a quantiser leaves in F32, and the embedding, whose pattern the tolerances rest on.
MATRICES = r"^(?!.*(embed\.|embed_tokens|gate\.weight|weights_proj|hc_|[._]ape))"
FIRST_SERIAL = 1024


def as_gguf(checkpoint: Checkpoint, types: str, **options: Any) -> Checkpoint:
    """Matrices take the types in turn. A type waits for a matrix whose rows are whole blocks of it."""
    checkpoint = without_outliers(checkpoint)
    files, weights = _convert(checkpoint, MATRICES, types, options)
    return Checkpoint(checkpoint.config, {}, weights, files, integer_weights=r"^(?!.*(gate|weights_proj|_hc)$)")


def with_gguf_experts(checkpoint: Checkpoint, types: str, **options: Any) -> Checkpoint:
    files, weights = _convert(checkpoint, ROUTED, types, options)
    return replace(checkpoint, exact=weights, files=files, experts=(FOLDER, "LLAMAFILE"), integer_weights=ROUTED)


def converted_in_f32(checkpoint: Checkpoint, folder: Path, **options: Any) -> Path:
    """The converter's own output, with F32 for any Q8_0. No value changes, so the checkpoint's oracle holds for it."""
    model = converter_of(checkpoint, folder, options)
    usual, types = model.tensor_force_quant, gguf.GGMLQuantizationType
    model.tensor_force_quant = lambda *tensor: types.F32 if usual(*tensor) == types.Q8_0 else usual(*tensor)
    model.write()
    return folder / "model.gguf"


def rewritten(
    source: Path,
    target: Path,
    numbers: dict[str, int | None],
    tensors_for: Callable[[str, Any], Iterable[tuple[str, Any]]] = lambda name, data: [(name, data)],
) -> Path:
    """A copy with those keys set, or removed if None, and each tensor replaced by any number of the same type."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if key not in numbers and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, number in numbers.items():
        if number is not None:
            writer.add_uint32(key, number)
    for tensor in reader.tensors:
        for name, data in tensors_for(tensor.name, tensor.data):
            writer.add_tensor(name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def converter_of(checkpoint: Checkpoint, folder: Path, options: Any) -> Any:
    model = converter(checkpoint.write(folder / "source"), folder / "model.gguf", **options)
    # It knows tokenizers by their fingerprints, and this one is no real model's.
    model.get_vocab_base_pre = lambda _: "gpt-2"
    if "family" in options:  # its own set_vocab() also writes DSpark's noise token
        model.target_model_dir = model.dir_model
    else:
        model.set_vocab = model._set_vocab_gpt2
    gguf.MODEL_TENSORS[model.model_arch].append(gguf.MODEL_TENSOR.FFN_GATE_UP_EXP)  # or it would refuse to fuse
    return model


def _convert(checkpoint: Checkpoint, chosen: str, types: str, options: Any) -> tuple[dict[str, bytes], Any]:
    weights = checkpoint.weights()
    # The converter repacks V4's experts itself, and needs them as they are.
    packed = {name for name, tensor in checkpoint.tensors.items() if tensor.dtype == torch.int8}
    names = [name for name, w in weights.items() if w.dim() == 2 and w.is_floating_point() and re.search(chosen, name)]
    names = [name for name in names if name not in packed]
    values = torch.cat([torch.zeros(FIRST_SERIAL), *(weights[name].flatten() for name in names)])
    assert len(values) < 1 << 24
    source = weights | {name: t for name, t in checkpoint.tensors.items() if packed and re.search(ROUTED, name)}
    first = FIRST_SERIAL
    for name in names:
        shape, end = weights[name].shape, first + weights[name].numel()
        source[name], weights[name] = torch.arange(first, end).float().view(shape), values[first:end].view(shape)
        first = end
    source |= {name: t for name, t in checkpoint.tensors.items() if name.endswith("enorm.weight")}

    kinds, random = [gguf.GGMLQuantizationType[name] for name in types.split()], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
        model = converter_of(Checkpoint(config, source), Path(temporary), options)
        add_tensor = model.gguf_writer.add_tensor

        def add_random_tensor(name: str, data: Any, raw_dtype: Any = None) -> None:
            if isinstance(data, gguf.LazyChunkedTensor):
                data = np.concatenate([load() for load in data._chunks])
            if data.dtype == np.float32 and data.min() >= FIRST_SERIAL:
                places = torch.from_numpy(data.astype(np.int64))
                raw_dtype = _next_that_fits(kinds, data.shape[-1])
                data = _random_blocks(raw_dtype, values[places].numpy(), random)
                values[places] = torch.from_numpy(gguf.quants.dequantize(data, raw_dtype))
            add_tensor(name, data, raw_dtype=raw_dtype)

        model.gguf_writer.add_tensor = add_random_tensor
        model.tensor_force_quant = lambda *_: False
        model.write()
        return {f"{FOLDER}/{file.name}": file.read_bytes() for file in Path(temporary).glob("*.gguf")}, weights


def _next_that_fits(queue: list[Any], columns: int) -> Any:
    kind = next(kind for kind in queue if columns % gguf.GGML_QUANT_SIZES[kind][0] == 0)
    queue.remove(kind)
    queue.append(kind)
    return kind


def _random_blocks(kind: Any, like: Any, random: np.random.Generator) -> Any:
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    if columns == 1:
        return gguf.quants.quantize(like, kind)
    stock = _blocks_of_size(kind, round(np.log2(like.std())))
    blocks = stock[random.integers(len(stock), size=like.size // columns)]
    # A block's factors are among its first and last bytes.
    middle = blocks[:, 4 : size - (8 if columns == 256 else 0)]
    middle[:] = random.integers(0, 256, middle.shape, np.uint8)
    return blocks.reshape(*like.shape[:-1], -1)


@cache
def _blocks_of_size(kind: Any, exponent: int) -> Any:
    """Random blocks whose values have about that RMS, and a small mean."""
    random, found = np.random.default_rng(kind), []
    while len(found) < 16:
        blocks = random.integers(0, 256, (1024, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.quants.dequantize(blocks, kind)
            sizes = np.sqrt(np.square(values).mean(1))
            found += list(blocks[(abs(np.log2(sizes) - exponent) < 0.5) & (abs(values.mean(1)) < 0.4 * sizes)])
    return np.stack(found)
