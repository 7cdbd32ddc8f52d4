"""llama.cpp's converter and its gguf package, which the build extracts from the pinned source archive."""

import importlib
import logging
import sys
from pathlib import Path
from typing import Any

from support.server import BINARY

sys.path[:0] = [str(p) for root in BINARY.parent.glob("oracles/*/vendor/llama.cpp") for p in (root, root / "gguf-py")]
gguf = importlib.import_module("gguf")
_USUAL_NAMES = dict(gguf.TensorNameMap.block_mappings_cfg)
for logger in ("gguf", "hf-to-gguf"):
    logging.getLogger(logger).setLevel(logging.ERROR)


def converter(
    folder: Path, target: Path, file_type: str = "ALL_F32", family: str = "", switches: Any = (), **options: Any
) -> Any:
    """Call its write() or write_vocab(). The options are those of convert_hf_to_gguf.py, whose --mtp sets the
    `switches` to mtp_only, and whose --dspark chooses another `family`."""
    conversion = importlib.import_module("conversion")
    gguf.TensorNameMap.block_mappings_cfg = dict(_USUAL_NAMES)  # a family's own names would stay for the next
    usual = conversion.get_model_class(conversion.ModelBase.load_hparams(folder, False)["architectures"][0])
    chosen = getattr(sys.modules[usual.__module__], family) if family else usual
    if switches:
        chosen = type(chosen.__name__, (chosen,), dict.fromkeys(switches, True) | {"model_arch": chosen.model_arch})
    return chosen(folder, gguf.LlamaFileType[file_type], target, eager=True, **options)
