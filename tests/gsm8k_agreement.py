"""Scores the default model on GSM8K's first questions, with Tandem and with transformers, and compares the two."""

import argparse
import copy
import json
import math
import re
import subprocess
from pathlib import Path

import torch
import transformers

from support import real_models
from support.server import BINARY, serve

STOPS = ["Question", "Assistant:", "<|separator|>"]


def last_number(text):
    return [int(digits) for digits in re.findall(r"[0-9]+", text.replace(",", ""))[-1:]]


def answers_of_tandem(folder, options):
    with serve("--model", folder, "--log-level", "warning") as server:
        flags = ["--data", options.data, "--port", server.port, "--num-shots", options.shots, "--json"]
        flags += ["--num-questions", options.questions, "--max-new-tokens", options.max_new_tokens]
        report = json.loads(subprocess.check_output([BINARY, "eval", "gsm8k", *map(str, flags)]))
        print(f"Tandem: {report['seconds']:.0f} s, {server.metrics()['sglang:cache_hit_rate']:.0%} of prompts cached")
    return [answer["text"] for answer in report["answers"]]


@torch.inference_mode()
def answers_of_transformers(folder, problems, options, batch=12):
    """Greedy, in FP32. The examples are computed once, so each question's padding lies after them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    examples = "".join(f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in problems[: options.shots])
    prompts = [tokenizer.encode(f"{examples}Question: {p['question']}\nAnswer:") for p in problems[: options.questions]]
    shared = len(tokenizer.encode(examples)) - 2
    assert all(prompt[:shared] == prompts[0][:shared] for prompt in prompts)
    examples_cache = model(torch.tensor([prompts[0][:shared]]), logits_to_keep=1).past_key_values

    for first in range(0, len(prompts), batch):
        rest = tokenizer.pad({"input_ids": [p[shared:] for p in prompts[first : first + batch]]}, return_tensors="pt")
        ids, mask = rest.input_ids, torch.nn.functional.pad(rest.attention_mask, (shared, 0), value=1)
        cache = copy.deepcopy(examples_cache)
        cache.batch_repeat_interleave(len(ids))
        outputs = [[] for _ in ids]
        open_rows = list(range(len(ids)))
        for _ in range(options.max_new_tokens):
            positions = (mask.cumsum(1) - 1)[:, -ids.shape[1] :]
            inputs = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache, "logits_to_keep": 1}
            ids = model(ids, **inputs).logits.argmax(-1)
            going = []
            for place, row in enumerate(open_rows):
                outputs[row].append(ids[place].item())
                text = tokenizer.decode(outputs[row])
                if not any(stop in text for stop in [*STOPS, tokenizer.eos_token]):
                    going.append(place)
            if not going:
                break
            if len(going) < len(open_rows):
                cache.batch_select_indices(torch.tensor(going))
            open_rows = [open_rows[place] for place in going]
            ids, mask = ids[going], torch.nn.functional.pad(mask[going], (0, 1), value=1)
        for text in tokenizer.batch_decode(outputs, skip_special_tokens=True):
            yield re.split("|".join(map(re.escape, STOPS)), text)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--questions", type=int, default=60)
    parser.add_argument("--shots", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=200)
    options = parser.parse_args()
    problems = [json.loads(line) for line in options.data.read_text().splitlines()]
    folder = real_models.find(real_models.GRANITE)
    assert folder, "the default model cannot be downloaded"

    ours = answers_of_tandem(folder, options)
    theirs = list(answers_of_transformers(folder, problems, options))
    right = [
        {i for i, text in enumerate(texts) if last_number(text) == last_number(problems[i]["answer"])}
        for texts in (ours, theirs)
    ]
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"Of {len(ours)}, Tandem gets {len(right[0])} right and transformers {len(right[1])}; {same} texts are equal")
    # McNemar's test, at two standard deviations.
    assert abs(len(right[0]) - len(right[1])) <= 2 * math.sqrt(len(right[0] ^ right[1]))


if __name__ == "__main__":
    main()
