"""Varied JSON schemas whose every instance is short, so that even a random model comes to an end."""

from typing import Any

WORD = {"type": "string", "minLength": 1, "maxLength": 12}
SMALL = {"type": "integer", "minimum": -20, "maximum": 300}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS: list[dict[str, Any]] = [
    record(name=WORD, age=SMALL, member={"type": "boolean"}),
    record(colour={"enum": ["red", 'a "quoted" é', None, 7]}, version={"const": 2}),
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 5},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    record(home={"$ref": "#/$defs/place"}, work={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(city=WORD)}},
    record(value={"anyOf": [WORD, SMALL, {"type": "null"}]}),
    record(first=WORD, second=SMALL, third=WORD) | {"required": ["second"]},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False},
    record(rows={"type": "array", "items": record(id=SMALL, ok={"type": ["boolean", "null"]}), "maxItems": 3}),
    record(share={"type": "number", "minimum": 0, "maximum": 1}, 名前=WORD),
]
