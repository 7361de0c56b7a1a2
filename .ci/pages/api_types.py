"""Prints the shapes in the OpenAPI document as TypeScript, so that the pages are checked against the real replies."""

import json

from aioflow import Engine
from aioflow.web import create_app

SIMPLE = {"string": "string", "integer": "number", "number": "number", "boolean": "boolean", "null": "null"}


def name_of(reference):
    return reference.rpartition("/")[2].replace("-", "_")


def type_of(schema):
    if not isinstance(schema, dict):
        return "any"
    if "$ref" in schema:
        return name_of(schema["$ref"])
    if "anyOf" in schema:
        return " | ".join(map(type_of, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return " | ".join(map(json.dumps, schema.get("enum") or [schema["const"]]))
    if "prefixItems" in schema:
        return f"[{', '.join(map(type_of, schema['prefixItems']))}]"
    if schema.get("type") == "array":
        return f"({type_of(schema.get('items'))})[]"
    if "properties" in schema:
        required = schema.get("required", ())
        fields = (f'"{name}"{"?" * (name not in required)}: {type_of(of)}' for name, of in schema["properties"].items())
        return f"{{ {'; '.join(fields)} }}"
    if schema.get("type") == "object":
        return f"Record<string, {type_of(schema.get('additionalProperties'))}>"
    return SIMPLE.get(schema.get("type"), "any")


print("declare namespace Api {")
for name, schema in create_app(Engine([]), token="never served").openapi()["components"]["schemas"].items():
    print(f"  type {name_of(name)} = {type_of(schema)};")
print("}")
