"""Has the default model fill in schemas, and has lm-eval score it through /v1/completions on made-up local tasks."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import jsonschema

from support import real_models
from support.schemas import SCHEMAS
from support.server import serve

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Spain": "Madrid", "Peru": "Lima"}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": list(CAPITALS.values()), "doc_to_target": "index"},
    "recall": {
        "output_type": "generate_until",
        "doc_to_target": "city",
        "generation_kwargs": {"until": ["\n", ".", ","], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
    },
}


def check_schemas(server):
    valid = 0
    for seed, schema in enumerate(SCHEMAS):
        body = {
            "messages": [{"role": "user", "content": "Make up some data, as compact JSON."}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "data", "schema": schema}},
        }
        reply = server.post("/v1/chat/completions", body | {"n": 10, "seed": seed, "temperature": 1, "max_tokens": 600})
        for choice in reply["choices"]:
            jsonschema.validate(json.loads(choice["message"]["content"]), schema)
            valid += 1
    print(f"All {valid} samples are valid")


def check_lm_eval(program, server, model, folder):
    rows = [{"country": country, "city": city, "index": i} for i, (country, city) in enumerate(CAPITALS.items())]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "description": "Country: Germany\nCapital: Berlin\n\n",
        "doc_to_text": "Country: {{country}}\nCapital:",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    arguments = f"model={model},base_url=http://127.0.0.1:{server.port}/v1/completions"
    flags = ["--model_args", arguments, "--include_path", folder, "--tasks", ",".join(TASKS)]
    subprocess.run([program, "--model", "local-completions", *flags, "--output_path", folder / "out"], check=True)
    results = json.loads(next((folder / "out").rglob("results*.json")).read_text())["results"]
    assert results["choose"]["acc,none"] == 1
    assert results["recall"]["exact_match,none"] == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lm_eval", type=Path, help="the lm_eval program, from `pip install lm-eval[api] transformers`")
    options = parser.parse_args()
    model = real_models.find(real_models.GRANITE)
    assert model, "the default model cannot be downloaded"
    with serve("--model", model, "--log-level", "warning") as server, tempfile.TemporaryDirectory() as folder:
        check_lm_eval(options.lm_eval, server, model, Path(folder))
        check_schemas(server)


if __name__ == "__main__":
    main()
