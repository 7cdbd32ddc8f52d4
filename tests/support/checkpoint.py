"""A checkpoint in memory, and the ways it can lie on disk."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.number_formats import Tensors, dequantised


@dataclass
class Checkpoint:
    config: dict[str, Any]
    tensors: Tensors  # under their names on disk, in their types on disk
    exact: Tensors = field(
        default_factory=dict
    )  # the values of weights that another tool decoded, or that replace them
    files: dict[str, bytes] = field(default_factory=dict)  # further ones; all of them, if there are no tensors
    experts: tuple[str, str] | None = None  # the subfolder for --kt-weight-path, and its --kt-method
    integer_weights: str | None = None  # a pattern of the modules whose inputs the CPU rounds to 8 bits

    def weights(self) -> Tensors:
        """In FP32, without the draft layers."""
        layers = self.config.get("text_config", self.config)["num_hidden_layers"]
        drafts = rf"mtp\.|model\.(language_model\.)?layers\.{layers}\."
        own = {name: tensor for name, tensor in self.tensors.items() if not re.match(drafts, name)}
        own = {n: t for n, t in own.items() if n.endswith("bias") or n.rpartition(".")[0] + ".weight" not in self.exact}
        own = {name: tensor for name, tensor in own.items() if not name.endswith("ngram_embedding.weight_scale")}
        return dequantised(own) | self.exact

    def write(self, folder: Path, shards: int = 1) -> Path:
        """Tensors are dealt to the shards in turn, so that a weight and its scale lie in different files."""
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        if not self.tensors:
            return folder
        write_config(folder, self.config)
        if "tokenizer.json" not in self.files:
            byte_tokenizer().save(str(folder / "tokenizer.json"))
        if shards == 1:
            save_file(self.tensors, folder / "model.safetensors", {"format": "pt"})
            return folder
        weight_map = {}
        for shard in range(shards):
            file = shard_name(shard, shards)
            names = list(self.tensors)[shard::shards]
            save_file({name: self.tensors[name] for name in names}, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(names, file)
        total_size = sum(tensor.nbytes for tensor in self.tensors.values())
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder


def shard_name(shard: int, shards: int) -> str:
    return f"model-{shard + 1:05}-of-{shards:05}.safetensors"


def write_config(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def byte_tokenizer(words: Iterable[str] = ()) -> Tokenizer:
    """A token for each byte, and then for each word, which is spelled as in tokenizer.json."""
    spellings = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def add_to_hub_cache(folder: Path, cache: Path, repo_id: str) -> Path:
    """Links a folder's files into a hub cache as a new main revision. Returns the models--org--name folder."""
    model = cache / f"models--{repo_id.replace('/', '--')}"
    revision = hashlib.sha1(bytes(folder)).hexdigest()
    snapshot = model / "snapshots" / revision
    for part in (snapshot, model / "blobs", model / "refs"):
        part.mkdir(parents=True, exist_ok=True)
    for file in filter(Path.is_file, folder.iterdir()):
        blob = hashlib.sha256(bytes(file)).hexdigest()
        os.link(file, model / "blobs" / blob)
        (snapshot / file.name).symlink_to(Path("../../blobs") / blob)
    (model / "refs" / "main").write_text(revision)
    return model
