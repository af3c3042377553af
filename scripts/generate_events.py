"""Prints the Python SDK's event classes, from `schema/events.json`.

python3 scripts/generate_events.py >python/coppice/_event_models.py
"""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

DEFINITIONS: dict[str, Schema] = json.loads((Path(__file__).parents[1] / "schema/events.json").read_text())["$defs"]
# Other objects inside an event stay dictionaries.
NAMED = {"OsText": "Text", "Usage": "Usage"}
SIMPLE = {"boolean": "bool", "integer": "int", "null": "None", "number": "float", "string": "str"}
# `from` is a keyword in Python.
NAMES_FOR_FROM = {"observation": "sender"}
WIDTH_IN_CLASS = 116
HEAD = '''"""A class for each type of event. `scripts/generate_events.py` writes this file from the schema."""

from typing import Any, Literal

from pydantic import Field

from ._records import Event, Marked, Record, Text
'''


@dataclass
class Attribute:
    schemas: list[Schema]
    """One for each variant of the event that has it."""
    is_required: bool


def referent(schema: Schema) -> str:
    return str(schema["$ref"]).rpartition("/")[2]


def attributes_of(schema: Schema) -> dict[str, Attribute]:
    """Serde flattens nested structs and enums into one object, which the schema states in parts."""
    required = schema.get("required", [])
    found = {name: Attribute([each], name in required) for name, each in schema.get("properties", {}).items()}
    for part in schema.get("allOf", []) + ([DEFINITIONS[referent(schema)]] if "$ref" in schema else []):
        found |= attributes_of(part)
    variants = [attributes_of(variant) for variant in schema.get("oneOf", [])]
    for name in dict.fromkeys(name for variant in variants for name in variant):
        uses = [variant[name] for variant in variants if name in variant]
        is_required = len(uses) == len(variants) and all(use.is_required for use in uses)
        found[name] = Attribute([each for use in uses for each in use.schemas], is_required)
    return found


def types_of(schema: Schema) -> Iterator[str]:
    """The members of a union. A literal is given in quotes."""
    if "$ref" in schema:
        name = referent(schema)
        yield from [NAMED[name]] if name in NAMED else types_of(DEFINITIONS[name])
    elif "const" in schema or "enum" in schema:
        yield from map(json.dumps, schema.get("enum") or [schema["const"]])
    elif "type" in schema:
        for kind in [schema["type"]] if isinstance(schema["type"], str) else schema["type"]:
            if kind == "array":
                yield f"list[{annotation([schema.get('items', {})])}]"
            else:
                yield "dict[str, Any]" if kind == "object" else SIMPLE[kind]
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from types_of(member)
    else:
        yield "Any"


def annotation(schemas: list[Schema]) -> str:
    """A choice of words also takes any other string, since a later daemon may add to it. A lone word is a tag."""
    members = dict.fromkeys(member for schema in schemas for member in types_of(schema))
    literals = [member for member in members if member.startswith('"')]
    if len(literals) > 1:
        members["str"] = None
    others = sorted((member for member in members if member not in literals), key=lambda member: member == "None")
    return " | ".join(([f"Literal[{', '.join(literals)}]"] if literals else []) + others)


def docstring(schema: Schema) -> list[str]:
    lines = textwrap.wrap(schema.get("description", ""), 110)
    if lines:
        lines[0] = f'"""{lines[0]}'
        lines[-1] += '"""'
    return lines


def declaration(name: str, typed: str, assignment: str) -> list[str]:
    """An attribute's lines, broken as `ruff format` would."""
    if len(line := f"{name}: {typed}{assignment}") <= WIDTH_IN_CLASS:
        return [line]
    inner = f"    {typed}"
    parts = [inner] if len(inner) <= WIDTH_IN_CLASS else inner.replace(" | ", "\n    | ").splitlines()
    return [f"{name}: (", *parts, f"){assignment}"]


def field(name: str, attribute: Attribute, kind: str) -> list[str]:
    typed, default = annotation(attribute.schemas), None
    if not attribute.is_required:
        if "default" in attribute.schemas[0]:
            default = json.dumps(attribute.schemas[0]["default"])
        elif typed == "bool" or typed.startswith("list"):
            default = "False" if typed == "bool" else "[]"
        else:
            typed, default = annotation([*attribute.schemas, {"type": "null"}]), "None"
    if name == "from":
        name = NAMES_FOR_FROM.get(kind, "source")
        default = f'Field(default={default}, alias="from")' if default else 'Field(alias="from")'
    return [*declaration(name, typed, f" = {default}" if default else ""), *docstring(attribute.schemas[0])]


def class_for(name: str, base: str, schema: Schema, kind: str = "") -> str:
    attributes = attributes_of(schema)
    if attributes.pop("reversibility", None):
        base = "Marked"
    lines = docstring(schema) or (docstring(DEFINITIONS[referent(schema)]) if "$ref" in schema else [])
    lines += [""] if lines else []
    for each in sorted(attributes, key=lambda each: each != "type"):
        lines += field(each, attributes[each], kind)
    return f"\nclass {name}({base}):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def main() -> None:
    classes = {"Usage": class_for("Usage", "Record", DEFINITIONS["Usage"])}
    for event in DEFINITIONS["Event"]["oneOf"]:
        kind = event["properties"]["type"]["const"]
        name = kind.title().replace("_", "")
        classes[name] = class_for(name, "Event", event, kind)
    names = "".join(f'    "{name}",\n' for name in sorted(classes))
    print(HEAD, f"__all__ = [\n{names}]\n", *classes.values(), sep="\n", end="")


if __name__ == "__main__":
    main()
