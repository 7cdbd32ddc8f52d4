"""Writes under a schema's masks, with no model, and holds what the parser returns against `jsonschema`.

TANDEM_SCHEMA_SEEDS sets how many schemas each property test draws.
"""

import json
import os
import re
import subprocess
from collections import Counter
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from support.random_schemas import Drawer
from support.schemas import record
from support.server import BINARY

SEEDS = range(int(os.environ.get("TANDEM_SCHEMA_SEEDS", "200")))
DSML_END = "</｜DSML｜parameter>"
TAGGED = ["deepseekv4", "minimax-m2", "glm45", "qwen3_coder"]
MARKUPS = [*TAGGED, "hermes", "kimi_k2", "deepseekv3", "deepseekv31", "granite"]
# The tokens besides bytes, and the bytes that weigh more than 1. Some cross from one part of a value into the next.
WEIGHTS = {
    **dict.fromkeys(['"', ",", "}", "]", '",', '"}', '"]', '":', ',"'], 20),
    **dict.fromkeys(["\\", "\\n", '\\"', "\\ud83d", "\\u00e9", "é", "語", "😀", "\n", "ab", "a", "b", "@", "."], 5),
    **dict.fromkeys(["null", "true", "7", "0", "[1]", "{}", "e-", "<tool_call>", "<parameter=a>", "<arg_key>"], 5),
    **dict.fromkeys([DSML_END, "</parameter>", "\n</parameter>", "</arg_value>", "</think>", "<eos>"], 40),
}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "</think>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in WEIGHTS if len(text) > 1 or text > "ÿ"])
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = [WEIGHTS.get(tokenizer.decode([token], False), 1) for token in range(tokenizer.get_vocab_size())]
    command = [BINARY.with_name("grammar_probe"), folder, str(tokenizer.token_to_id("<eos>"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def request(**fields):
            process.stdin.write(
                json.dumps(fields | ({"weights": weights} if "samples" in fields else {})).encode() + b"\n"
            )
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield request


def tool(parameters, strict=True, name="act"):
    return {"function": {"name": name, "parameters": parameters, "strict": strict}}


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid", "email"]))


def loads(text):
    def without_repeats(pairs):
        assert len(dict(pairs)) == len(pairs), text
        return dict(pairs)

    return json.loads(text, object_pairs_hook=without_repeats)


def finished(reply):
    assert "refused" not in reply, reply
    assert [output["text"] for output in reply["outputs"] if output["ending"] == "dead end"] == []
    return [output for output in reply["outputs"] if output["ending"] == "stop"]


def can_write(ask, schema, texts, **options):
    reply = ask(schema=schema, texts=texts, **options)
    return [output["text"] for output in finished(reply)]


def check_drawn(ask, draw, read):
    """`draw(seed)` gives a schema and a request, and `read(output)` the values in an output."""
    counts = Counter()
    for seed in SEEDS:
        schema, request = draw(seed)
        reply = ask(**request, samples=6, seed=seed)
        if "refused" in reply:
            named = re.findall(r'"([$a-zA-Z]+)"', reply["refused"])
            assert any(f'"{keyword}":' in json.dumps(schema) for keyword in named), (schema, reply)
            counts["refused"] += 1
            continue
        counts["accepted"] += 1
        counts["outputs"] += len(reply["outputs"])
        for output in finished(reply):
            counts["finished"] += 1
            for value in read(output):
                try:
                    for judge in validator(schema), jsonschema.validators.validator_for(schema)(schema):
                        assert judge.is_valid(value), (seed, json.dumps(schema), output["text"])
                except RecursionError:  # a reference that leads back to itself
                    counts["undecided"] += 1
    print(dict(counts))
    assert counts["accepted"] > 0.5 * len(SEEDS)
    assert counts["finished"] - counts["undecided"] > 0.8 * counts["outputs"]


def test_every_finished_answer_is_valid_or_its_schema_is_refused(ask):
    def draw(seed):
        schema = Drawer(seed).document()
        return schema, {"schema": schema}

    check_drawn(ask, draw, lambda output: [json.loads(output["content"])])


def test_every_finished_call_is_valid_or_its_schema_is_refused(ask):
    def draw(seed):
        schema = Drawer(seed).document("object")
        markups = [*TAGGED, *MARKUPS]
        return schema, {"tools": [tool(schema)], "markup": markups[seed % len(markups)], "parallel": seed % 5 == 0}

    def read(output):
        assert (bool(output["calls"]), output["content"].strip()) == (True, ""), output
        return [json.loads(arguments) for _, arguments in output["calls"]]

    check_drawn(ask, draw, read)


def test_without_strict_every_valid_value_can_be_written(ask):
    written = 0
    for seed in SEEDS:
        drawer = Drawer(seed, open_objects=True)
        schema = drawer.document()
        if re.search(r'"(\$schema|dependencies)"', json.dumps(schema)):
            continue  # Tandem also enforces the keywords that the schema's draft ignores
        # Python's \w, $ and the like match more than the standard's, and 1.0 is written as 1.
        values = [drawer.value() for _ in range(30)]
        texts = [json.dumps(value, ensure_ascii=False) for value in values if validator(schema).is_valid(value)]
        texts = [text for text in texts if not re.search(r"[é名]|\\n|1\.0", text)]
        assert can_write(ask, schema, texts, strict=False) == texts, (seed, json.dumps(schema))
        written += len(texts)
    assert written > 2 * len(SEEDS)


TEXT = {"type": "string"}
ONE_KEY = {"type": "object", "properties": {"road": TEXT, "box": TEXT}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (ONE_KEY | {"anyOf": [{"required": ["road"]}, {"required": ["box"]}]}, ['{"box":""}'], ["{}", "7"]),
        (
            ONE_KEY | {"oneOf": [{"required": ["road"]}, {"required": ["box"]}]},
            ['{"box":""}'],
            ['{"box":"","road":""}'],
        ),
        (ONE_KEY | {"dependentRequired": {"box": ["road"]}}, ['{"road":"","box":""}', "{}"], ['{"box":""}']),
        ({"properties": {"a": TEXT}, "required": ["a", "n"]}, ['{"a":"","n":[1]}'], ['{"a":""}']),
        ({"type": "object", "minProperties": 2}, ['{"k":1,"kk":1}'], ['{"k":1,"k":1}', '{"k":1,"\\u006b":1}']),
        ({"minimum": 2e-8, "maximum": 9e-8}, ["5e-08", "0.00000002", "9.0E-8"], ["0", "1e-8", "9.1e-8", "5"]),
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["1e-5", "0.999"], ["0.0", "1", "0." + "9" * 20]),
        ({"type": "integer", "maximum": 2**63 - 1}, [str(2**63 - 1), "-5"], [str(2**63), "1.5"]),
        ({"multipleOf": 0.25, "minimum": -1}, ["-0.75", "3", "2.5"], ["0.3", "-1.25"]),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, ["1", "2.5", '"a"'], ["2", "2.0", "1.5"]),
        ({"$defs": {"w": TEXT}, "$ref": "#/$defs/w", "maxLength": 3}, ['"abc"'], ['"abcd"']),
        ({"enum": ["a", "abc", 5], "minLength": 2}, ['"abc"', "5"], ['"a"']),
        (
            {"minLength": 2, "maxLength": 2},
            ['"a\\n"', '"\\"\\\\"', '"\\ud83d\\ude00é"'],
            ['"\\n"', '"ab\\n"', '"\\ud83da"'],
        ),
        ({"pattern": "^(ab)+$", "minLength": 3, "maxLength": 5}, ['"abab"'], ['"ab"', '"ababab"']),
        ({"pattern": "^.[^a]$"}, ['"\\"\\n"'], ['""b"', '"a\n"', '"a\\"']),
        ({"pattern": "^ftp:|z$"}, ['"ftp://host"', '"quiz"'], ['"a ftp:"', '"zoo"']),
        ({"format": "date"}, ['"2000-02-29"'], ['"1900-02-29"', '"2023-04-31"']),
        ({"type": "array"}, ['["red", [1], {}]'], ["{}"]),
        ({"if": TEXT, "then": {"minLength": 1}, "else": {"not": {"const": 0}}}, ['"a"', "1"], ['""', "0", "0.0"]),
    ],
)
def test_keywords_together(ask, schema, valid, invalid):
    assert all(validator(schema).is_valid(json.loads(text)) for text in valid)
    assert can_write(ask, schema, valid + invalid) == valid


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"uniqueItems": True}, "uniqueItems"),
        ({"items": {"contains": TEXT}}, "contains"),
        ({"properties": {"a": {"maxSpaces": 2}}}, "maxSpaces"),
        ({"multipleOf": 0.01}, "multipleOf"),
        ({"pattern": r"^\p{L}+$"}, "pattern"),
        ({"pattern": "^(ab){1,99999}$"}, "pattern"),
        ({"$ref": "https://example.org/schema"}, "$ref"),
        ({"$ref": "#"}, "$ref"),
        ({"allOf": [{}], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"minLength": "3"}, "minLength"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "maximum"),
        (record(next={"$ref": "#"}), "required"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_or_else_left_out(ask, schema, keyword):
    assert f'"{keyword}"' in ask(schema=schema)["refused"]
    assert can_write(ask, schema, ['"fern"'], strict=False) == ['"fern"']


class Colour(Enum):
    RED = "red"
    TEAL = "teal"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(gt=0, le=9)] = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Visit(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    id: UUID
    when: tuple[date, time, datetime, timedelta]
    page: pydantic.HttpUrl
    fee: Decimal
    weights: dict[Colour, float]
    notes: dict[str, Annotated[str, pydantic.Field(max_length=9)]]


def test_a_pydantic_model(ask):
    visit = Visit(
        pet=Dog(kind="dog", friend=Dog(kind="dog")),
        id=UUID(int=7),
        when=(
            date(2024, 2, 29),
            time.fromisoformat("08:30Z"),
            datetime.fromisoformat("2024-05-06T07:08Z"),
            timedelta(hours=30),
        ),
        page="https://example.org/a%20b?c=d#e",
        fee=Decimal("12.50"),
        weights={Colour.TEAL: 1.5e-7},
        notes={"eats": "all\n"},
    )
    texts = [visit.model_dump_json(), visit.model_dump_json(indent=2)]
    assert can_write(ask, Visit.model_json_schema(), texts) == texts


def test_only_a_strict_answer_keeps_its_required_keys_in_order(ask):
    schema = record(why=TEXT, verdict=TEXT)
    texts = ['{"why":"","verdict":""}', '{"verdict":"","why":""}']
    assert can_write(ask, schema, texts) == texts[:1]
    assert can_write(ask, schema, texts, strict=False) == texts


def call(markup, *arguments):
    """Each argument is a name and a value."""
    block, tags = {
        "deepseekv4": (
            '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="act">\n{}</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
            '<｜DSML｜parameter name="{0}" string="{2}">{1}' + DSML_END + "\n",
        ),
        "minimax-m2": (
            '<minimax:tool_call>\n<invoke name="act">\n{}</invoke>\n</minimax:tool_call>',
            '<parameter name="{0}">{1}</parameter>\n',
        ),
        "glm45": ("<tool_call>act{}</tool_call>", "<arg_key>{0}</arg_key><arg_value>{1}</arg_value>"),
        "qwen3_coder": (
            "<tool_call>\n<function=act>\n{}</function>\n</tool_call>",
            "<parameter={0}>\n{1}\n</parameter>\n",
        ),
        "hermes": ('<tool_call>\n{{"name": "act", "arguments": {{{}}}}}\n</tool_call>', None),
    }[markup]
    if tags is None:
        return block.format(", ".join(f'"{name}": {json.dumps(value)}' for name, value in arguments))
    written = [
        (name, v if isinstance(v, str) else json.dumps(v), json.dumps(isinstance(v, str))) for name, v in arguments
    ]
    return block.format("".join(tags.format(*each) for each in written))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("markup", [*TAGGED, "hermes"])
def test_arguments_come_in_any_order_and_once(ask, markup, strict):
    properties = {f"n{i}": {"type": "integer"} for i in range(70)}
    properties |= {"tags": {"type": "array"}, "link": TEXT | {"pattern": "^ssh:"}, "note": TEXT | {"pattern": r"\S"}}
    schema = {"type": "object", "properties": properties, "required": ["n1", "n69"]}
    given = [("note", ' two "words"\n'), ("n69", 4), ("tags", ["x", {}]), ("link", "ssh://host"), ("n1", 2), ("n0", 1)]
    wrong = [given[2:], [*given, ("n69", 4)], [*given, ("n0", 1)], [("link", "a ssh:"), given[1], given[4]]]
    texts = [call(markup, *each) for each in [given, given[::-1], *wrong]]
    outputs = finished(ask(tools=[tool(schema, strict)], markup=markup, texts=texts))
    assert [output["text"] for output in outputs] == texts[:2]
    assert [loads(output["calls"][0][1]) for output in outputs] == [dict(given)] * 2


@pytest.mark.parametrize("markup", TAGGED[1:])
def test_a_bare_string_cannot_turn_into_an_invalid_number(ask, markup):
    schema = record(size={"type": ["string", "integer"], "maximum": 9})
    texts = [call(markup, ("size", size)) for size in ("9", "10 cm", "10")]
    outputs = finished(ask(tools=[tool(schema)], markup=markup, texts=texts))
    assert [loads(output["calls"][0][1])["size"] for output in outputs] == [9, "10 cm"]


@pytest.mark.parametrize("text", [{"forced": False}, {"schema": TEXT}, {"regex": r"[\s\S]*"}])
@pytest.mark.parametrize("markup", TAGGED[1:3])
def test_no_text_holds_an_unchecked_call(ask, markup, text):
    good, bad = (call(markup, ("n", n)) for n in (1, 2))
    texts = [f"{bad}</think>{good}", '</think>"Hi"', f"</think>{bad}", f"</think>{json.dumps(bad)}", bad]
    reply = ask(tools=[tool(record(n={"const": 1}))], markup=markup, reasons=True, texts=texts, **text)
    assert [output["calls"] for output in finished(reply)] == [[["act", '{"n": 1}']], []]


def test_a_checked_call_may_end_the_turn_inside_the_reasoning(ask):
    texts = ["So:\n" + call("hermes", ("note", note)) for note in ("hi", 7, "</think>")]
    reply = ask(tools=[tool(record(note=TEXT))], markup="hermes", reasons=True, texts=texts)
    assert [output["calls"] for output in finished(reply)] == [[["act", '{"note": "hi"}']]]


@pytest.mark.parametrize("markup", MARKUPS)
def test_many_tools(ask, markup):
    fields = [
        TEXT,
        TEXT | {"maxLength": 80},
        {"type": "number", "minimum": 1},
        {"enum": ["open", "shut"]},
        {"items": TEXT},
    ]
    schemas = {f"t{i}": {"properties": {f"f{i}_{k}": each for k, each in enumerate(fields)}} for i in range(120)}
    reply = ask(tools=[tool(schema, name=name) for name, schema in schemas.items()], markup=markup, samples=10)
    calls = [output["calls"][0] for output in finished(reply)]
    assert len({name for name, _ in calls}) > 3
    assert all(validator(schemas[name]).is_valid(loads(arguments)) for name, arguments in calls)
    assert reply["seconds"] < 3
