"""JSON Schemas for editors. No key is required and any may be null, because a file is one layer among several."""

from typing import Any

from dynorig.config.plan import Recipe, format_deadline
from dynorig.config.recipes import bundled_names
from dynorig.config.stack_file import FILE_KEYS, NAMESPACE, REGION
from dynorig_components.engines import ENGINES

Schema = dict[str, Any]

_DRAFT = "http://json-schema.org/draft-07/schema#"
_KEPT = ("enum", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "maxLength", "maxItems")


def settings() -> dict[str, Schema]:
    """Returns the schema of each top-level key. `x-required` marks what the merged settings must hold."""
    whole = Recipe.model_json_schema()
    sections: dict[str, Schema] = _partial(whole, whole["$defs"])["properties"]
    sections["serving"]["properties"]["engine"]["enum"] = [*ENGINES, None]
    sections["deadline"]["default"] = format_deadline(Recipe.model_fields["deadline"].default)
    concurrency = sections["benchmark"]["properties"]["concurrency"]
    concurrency |= {"type": ["integer", "array", "null"], "exclusiveMinimum": 0}
    sections["benchmark"]["properties"]["requestRate"] |= {"type": ["number", "array", "null"], "exclusiveMinimum": 0}
    del sections["cluster"]["x-required"], sections["cluster"]["properties"]["kind"]["x-required"]
    sections["cluster"]["properties"]["kind"]["description"] = (
        "Defaults to `eks` if the recipe has a `hardware.instanceType`, else `existing`."
    )
    return sections


def recipe_schema() -> Schema:
    extends = _recipe_name("The recipe to merge over: a bundled name, or a path from this file's folder.")
    return {"$schema": _DRAFT, "title": "dynorig recipe", **_closed({"extends": extends} | settings())}


def stack_schema() -> Schema:
    own = {
        "recipe": _recipe_name("A bundled name, or a path from the project's root. Defaults to the stack's name."),
        "hfToken": _secret("The Hugging Face token. Set it with `pulumi config set --secret hfToken`."),
        "pullCredentials": _secret("A Docker config JSON. Set it with `pulumi config set --secret pullCredentials`."),
    } | settings()
    config = _closed(
        {REGION: {"type": "string", "description": "The region of an EKS cluster."}}
        | {NAMESPACE + key: schema for key, schema in own.items()}
    )
    config["patternProperties"] = {f"^(?!{NAMESPACE})[^:]+:": {}} | {
        f"^{key}$": {"$ref": f"#/properties/config/properties/{NAMESPACE}{key}"} for key in own
    }
    keys: dict[str, Schema] = {key: {} for key in FILE_KEYS}
    return {"$schema": _DRAFT, "title": "dynorig stack file", **_closed(keys | {"config": config})}


def _closed(properties: dict[str, Schema]) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": False, "properties": properties}


def _recipe_name(description: str) -> Schema:
    return {"type": "string", "description": description, "examples": bundled_names()}


def _secret(description: str) -> Schema:
    return _closed({"secure": {"type": "string"}}) | {"required": ["secure"], "description": description}


def _partial(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    if "$ref" in schema:
        return _partial(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        parts = [_partial(option, definitions) for option in options if option.get("type") != "null"]
        if "kind" in parts[0].get("properties", {}) and len(parts) > 1:
            return _kinds(parts)
        return parts[0] if len(parts) == 1 else _forms(parts)
    if "properties" in schema:
        properties = {}
        for key, field in schema["properties"].items():
            inner = properties[key] = _partial(field, definitions)
            if "description" in field:
                inner["description"] = " ".join(field["description"].split())
            if key in schema.get("required", ()):
                inner["x-required"] = True
            elif field.get("default") not in (None, "", [], {}) and "properties" not in inner:
                inner["default"] = field["default"]
        return _closed(properties) | {"description": schema.get("description", "")}
    result = {key: schema[key] for key in _KEPT if key in schema}
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        result["enum"] = [*choices, None]
    if "type" in schema:
        result["type"] = [schema["type"], "null"]
    if "items" in schema:
        result["items"] = _partial(schema["items"], definitions)
    return result


def _forms(parts: list[Schema]) -> Schema:
    """Joins the forms of one setting. Where two sections share a key, the first one describes it."""
    if "properties" not in parts[0]:
        return {"type": list(dict.fromkeys(name for part in parts for name in part["type"]))}
    keys = parts[0]["properties"]
    others = {key: field for part in parts[1:] for key, field in part["properties"].items() if key not in keys}
    return parts[0] | {"properties": keys | {key: _optional(field) for key, field in others.items()}}


def _optional(field: Schema) -> Schema:
    return {name: value for name, value in field.items() if name != "x-required"}


def _kinds(parts: list[Schema]) -> Schema:
    """Sections that differ by `kind` become one, since a layer need not name the kind."""
    properties: dict[str, Schema] = {}
    kinds: list[str] = []
    for part in parts:
        own = part["properties"]["kind"]["enum"][:-1]
        kinds += own
        for key, field in part["properties"].items():
            is_shared = all(key in each["properties"] for each in parts)
            note = "" if is_shared else f"For {' and '.join(f'`{kind}`' for kind in own)}."
            properties[key] = field | {"description": f"{note} {field.get('description', '')}".strip()}
    properties["kind"]["enum"] = [*kinds, None]
    return _closed(properties)
