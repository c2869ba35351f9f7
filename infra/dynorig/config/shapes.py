"""What the models expect at each key, for settings that are only a part of the whole."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.alias_generators import to_camel

Kind = Literal["text", "integer", "number", "switch", "section", "map", "list", "any", "other"]


@dataclass(frozen=True)
class Shape:
    kind: Kind
    keys: dict[str, "Shape"] = field(default_factory=dict)
    """Of a section."""
    item: "Shape | None" = None
    """Of a map or a list."""
    choices: tuple[str, ...] = ()

    def dotted_keys(self) -> Iterator[str]:
        for key, shape in self.keys.items():
            yield key
            yield from (f"{key}.{inner}" for inner in shape.dotted_keys())


ANY = Shape("any")
TEXT = Shape("text")
_SCALARS: dict[object, Shape] = {str: TEXT, int: Shape("integer"), float: Shape("number"), bool: Shape("switch")}


@functools.cache
def shape_of(model: type[BaseModel]) -> Shape:
    fields = model.model_fields.items()
    return Shape("section", {info.alias or to_camel(name): _shape(info.annotation) for name, info in fields})


def _shape(annotation: object) -> Shape:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _shape(arguments[0])
    if origin in (Union, UnionType):
        return functools.reduce(_either, (_shape(option) for option in arguments if option is not NoneType))
    if origin is Literal:
        return Shape("text", choices=arguments)
    if origin is list:
        return Shape("list", item=_shape(arguments[0]))
    if origin is dict:
        return Shape("map", item=_SCALARS.get(arguments[1], ANY))
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return shape_of(annotation)
    return _SCALARS.get(annotation, Shape("other"))


def _either(one: Shape, other: Shape) -> Shape:
    if one.kind != other.kind:
        return ANY
    shared = {key: _either(one.keys[key], other.keys[key]) for key in one.keys.keys() & other.keys.keys()}
    return Shape(one.kind, one.keys | other.keys | shared, one.item, one.choices + other.choices)
