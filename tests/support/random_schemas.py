"""Draws JSON schemas that combine keywords freely, and JSON values to try against them."""

from random import Random
from typing import Any

Schema = dict[str, Any] | bool

NAMES = ["a", "b", "ab", "x1", "名"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
NUMBERS = [0, 1, -1, 2, 3, 7, 10, 100, -20, 0.5, 1.0, -2.25, 0.1, 99.99, 2e-8, 9e-8, 2**53 + 1, 2**63 - 1, 1e21, -1e300]
TEXTS = ["", "a", "b", "ab", "7", "null", "true", " a ", "a\n", '"q"', "[1]", "é語", "\\", "😀", "a</parameter>"]
PATTERNS = [
    *["a", "^a", "b$", "^a|b$", r"\S", r"^\d+$", r"^\D*$", r"^\w{2,4}$", r"\W", "^[^a]+$", "^.{2}$", "^(ab)+$", "^$"],
    *[r'^["\\]+$', r"^[\x00-\x1f]$", r"^\s.\s$", "^[é-語]{1,2}$", r"^(?!a)(?=.*\d).+$", r"^x\d$", r"\bab", r"(a)\1"],
]
FORMATS = ["date", "ipv4", "ipv6", "uuid", "email", "int32"]


class Drawer:
    """With `open_objects`, each list of properties says what other keys may hold, and there are no formats."""

    def __init__(self, seed: int, open_objects: bool = False):
        self.random = Random(seed)
        self.open_objects = open_objects

    def document(self, kind: str | None = None) -> dict[str, Any]:
        part = self.typed(kind, 0, references=False) if kind else self.keywords(0, references=False)
        if not kind:
            part.pop("type", None)
        schema = (self.typed(kind, 2) if kind else self.keywords(2)) | {"$defs": {"part": part}}
        if self.random.random() < 0.1:
            schema["$schema"] = "http://json-schema.org/draft-07/schema#"
        return schema

    def value(self, depth: int = 2) -> Any:
        pick, sample, count = self.random.choice, self.random.sample, self.random.randint(0, 3)
        kind = pick(["literal", "number", "text", "text", *(["list", "object"] if depth else [])])
        if kind == "list":
            return [self.value(depth - 1) for _ in range(count)]
        if kind == "object":
            return {name: self.value(depth - 1) for name in sample(NAMES, count)}
        return pick({"literal": [None, True, False], "number": NUMBERS[:-2], "text": TEXTS}[kind])

    def schema(self, depth: int) -> Schema:
        chance = self.random.random()
        if chance < 0.08 or depth < 0:
            return chance > 0.02 if depth >= 0 else {"type": self.random.choice(TYPES)}
        return {"$ref": "#"} if chance < 0.11 else self.keywords(depth)

    def keywords(self, depth: int, references: bool = True) -> dict[str, Any]:
        kind = self.random.choice([*TYPES[2:], "string", "object"])
        schema = self.typed(kind, depth, references)
        chance = self.random.random()
        if chance < 0.25:
            del schema["type"]
        elif chance < 0.4:
            schema["type"] = sorted({kind, self.random.choice(TYPES)})
        return schema

    def typed(self, kind: str, depth: int, references: bool = True) -> dict[str, Any]:
        pick, few = self.random.choice, self.random.randint

        def alike() -> dict[str, Any]:
            """Keywords about the same value, which so interact with these."""
            return self.some(kind, depth - 1) if self.random.random() < 0.85 else self.keywords(depth - 1, references)

        combinations = {
            "enum": lambda: [self.value(1) for _ in range(few(6, 16))],
            "const": lambda: self.value(1),
            "$ref": lambda: "#/$defs/part",
            **{word: lambda: [alike() for _ in range(few(1, 3))] for word in ("allOf", "anyOf", "oneOf")},
            **dict.fromkeys(("not", "if"), alike),
        }
        schema = {"type": kind} | self.some(kind, depth)
        for word in self.random.sample(list(combinations), pick([0, 0, 1, 1, 2]) if depth >= 0 else 0):
            if (word != "$ref" or references) and (word != "const" or self.random.random() < 0.3):
                schema[word] = combinations[word]()
        if "if" in schema:
            schema |= {word: alike() for word in pick([["then"], ["else"], ["then", "else"]])}
        return schema

    def some(self, kind: str, depth: int) -> dict[str, Any]:
        pick, few, sample = self.random.choice, self.random.randint, self.random.sample

        def part() -> Schema:
            return self.schema(depth - 1)

        def names() -> list[str]:
            return sample(NAMES, few(1, 2))

        bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        numbers = dict.fromkeys(bounds, lambda: pick(NUMBERS)) | {
            "multipleOf": lambda: pick([2, 3, 10, 0.5, 0.25, 0.1])
        }
        makers = {
            "integer": numbers,
            "number": numbers,
            "string": {
                "minLength": lambda: few(0, 4),
                "maxLength": lambda: few(1, 12),
                "pattern": lambda: pick(PATTERNS),
                "format": lambda: "int32" if self.open_objects else pick(FORMATS),
            },
            "array": {
                "items": part,
                "prefixItems": lambda: [part() for _ in range(few(1, 2))],
                "minItems": lambda: few(0, 2),
                "maxItems": lambda: few(1, 4),
                pick(["uniqueItems", "contains", "unevaluatedItems"]): lambda: pick([True, False]),
            },
            "object": {
                "required": names,
                pick(["additionalProperties"] * 4 + ["unevaluatedProperties"]): lambda: pick([False, part()]),
                "patternProperties": lambda: {pick(PATTERNS): part()},
                "propertyNames": lambda: self.some("string", -1) if few(0, 1) else {"enum": sample(NAMES, 3)},
                "minProperties": lambda: few(0, 3),
                "maxProperties": lambda: few(1, 4),
                pick(["dependentRequired", "dependencies"]): lambda: {pick(NAMES): names()},
                "dependentSchemas": lambda: {pick(NAMES): {"required": names()}},
            },
        }[kind]
        schema = {word: makers[word]() for word in sample(list(makers), few(0, 3 if kind == "object" else 2))}
        if kind == "object" and self.random.random() < 0.8:
            schema["properties"] = {name: part() for name in sample(NAMES, few(1, 4))}
        if self.open_objects and {"properties", "patternProperties"} & set(schema):
            schema.setdefault("additionalProperties", True)
        return schema
