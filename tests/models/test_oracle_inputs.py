"""The checkpoint writers and the oracle's number formats match what is published. These tests need no binary."""

import csv
import json

import pytest
import torch

from support import v4_checkpoints
from support.data import DATA
from support.number_formats import dequantised, hadamard, round_e2m1_by_32, round_e4m3

DTYPES = {
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I64": torch.int64,
}


def expand(span):
    """The table writes a range as first:last or first:last:step, and no range as a dash."""
    if span == "-":
        return [0]
    first, last, *step = map(int, span.split(":"))
    return range(first, last + 1, *step)


@pytest.mark.parametrize(
    ("model", "write"),
    [("deepseek-v4-flash", v4_checkpoints.flash), ("deepseek-v4-flash-0731", v4_checkpoints.flash_0731)],
)
def test_v4_writer_has_the_published_names_and_types(model, write):
    if not (DATA / model / "tensors.tsv").exists():
        pytest.skip(f"needs {model}/tensors.tsv in TANDEM_TEST_DATA")
    layers, experts = 5, 8
    config = json.loads((DATA / model / "config.json").read_text())
    with (DATA / model / "tensors.tsv").open() as table:
        published = {
            row["name"].format(L=layer, E=expert): (DTYPES[row["dtype"]], len(row["shape"].split(",")))
            for row in csv.DictReader(table, delimiter="\t")
            for layer in expand(row["L"])
            for expert in expand(row["E"])
            if layer < layers and expert < experts
        }
    ratios = config["compress_ratios"]
    checkpoint = write(
        num_hidden_layers=layers,
        n_routed_experts=experts,
        num_hash_layers=config["num_hash_layers"],
        compress_ratios=ratios[:layers] + ratios[config["num_hidden_layers"] :],
    )
    assert {name: (tensor.dtype, tensor.dim()) for name, tensor in checkpoint.tensors.items()} == published
    assert checkpoint.config.keys() <= config.keys()


def test_mxfp4_has_the_even_column_in_the_low_nibble():
    codes = torch.tensor([[0xF1, 0x5A] + [0] * 14], dtype=torch.uint8).view(torch.int8)
    scale = torch.tensor([[129]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    weights = dequantised({"w.weight": codes, "w.scale": scale})
    assert weights["w.weight"][0, :5].tolist() == [0.5 * 4, -6 * 4, -1 * 4, 3 * 4, 0]


def test_e2m1_rounds_ties_to_even_under_a_scale_rounded_up():
    values = torch.tensor([5.0, 0.25, 0.75, 1.25, 1.75, -2.5, 3.5, 5.1] + [0] * 24)
    assert (round_e2m1_by_32(values * 8)[:8] / 8).tolist() == [4, 0, 1, 1, 2, -2, 4, 6]


def test_e4m3_rounds_ties_to_even_under_a_scale_rounded_up():
    values = torch.tensor([449.0, 17, 19, 2.0**-9] + [0] * 60)
    assert round_e4m3(values)[:4].tolist() == [448, 16, 20, 0]


def test_hadamard_is_in_sylvester_order():
    assert hadamard(torch.tensor([1.0, 2, 4, 8])).tolist() == [7.5, -2.5, -4.5, 1.5]
