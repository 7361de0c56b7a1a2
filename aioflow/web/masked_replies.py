"""Masking a reply by its shape: users' values lose their secrets, and the structure around them stays whole.

Only a route's response model tells a user's value from a state or a field's name. What it does not describe is masked
whole.
"""

from datetime import datetime
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from pydantic import BaseModel
from typing_extensions import is_typeddict

from aioflow.secrets.masking import mask_record, mask_value
from aioflow.web.shapes import Word


def masked_as(value: Any, shape: Any) -> Any:
    """What the shape does not describe is masked whole."""
    origin, parts = get_origin(shape), get_args(shape)
    if shape in (Word, datetime, UUID) or origin is Literal or (type(shape) is type(Enum)):
        return value
    if origin in (Annotated, NotRequired):
        return masked_as(value, parts[0])
    if isinstance(value, dict) and (fields := _fields_of(shape)):
        return mask_record(value, lambda name, item: masked_as(item, fields.get(name)))
    if origin in (Union, UnionType) and len(choices := set(parts) - {NoneType}) == 1:
        return masked_as(value, *choices)
    if origin is dict and isinstance(value, dict):
        return {masked_as(name, parts[0]): masked_as(item, parts[1]) for name, item in value.items()}
    if origin is list and isinstance(value, list | tuple):
        return [masked_as(item, parts[0]) for item in value]
    return mask_value(value)


@cache
def _fields_of(shape: Any) -> dict[str, Any]:
    """Of a record, or of any record in a union."""
    if get_origin(shape) in (Union, UnionType):
        return {name: field for part in get_args(shape) for name, field in _fields_of(part).items()}
    is_model = type(shape) is type(BaseModel)
    return get_type_hints(shape, include_extras=True) if is_model or is_typeddict(shape) else {}
