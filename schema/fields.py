"""The kinds of value that a spec's models are made of: how each is read, and its JSON Schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, model_validator
from pydantic_core import core_schema

from shardlab.schema import sizes
from shardlab.schema.dtypes import DType, Number
from shardlab.schema.errors import KeyPath, ShardlabError, describe, quoted, suggest
from shardlab.schema.limits import MAX_RANK, MAX_SIZE
from shardlab.schema.sizes import Size
from shardlab.schema.spelling import DTYPES, canonical, parse_bytes, parse_choice, parse_dtype

T = TypeVar("T")

Entry: TypeAlias = "str | Number | tuple[Entry, ...]"
"""An operand: a name, a number, or a tuple of entries."""

QUOTE_TUPLES = 'inside { }, put quotes around tuples: "((4, 2),)"'


class Invalid(ValueError):
    """A validator's refusal. `at` leads from the value being validated to the part at fault."""

    def __init__(self, message: str, hint: str | None = None, at: KeyPath = (), key: bool = False) -> None:
        super().__init__(message)
        self.message, self.hint, self.at, self.key = message, hint, at, key


class Model(BaseModel):
    """A mapping in a spec. An optional key that is left empty counts as absent."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, regex_engine="python-re")

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        fields = cls.model_fields
        if cls.model_config["extra"] == "forbid":
            for key in written:
                if key not in fields:
                    raise unknown_key(key, fields)
        return {
            key: value
            for key, value in written.items()
            if value is not None or key not in fields or fields[key].is_required()
        }


def unknown_key(key: str, known: Mapping[str, object]) -> Invalid:
    hint = suggest(key.lower(), known)
    if ":" in key:
        hint = "put a space after the colon"
    elif key.endswith(")"):
        hint = QUOTE_TUPLES
    return Invalid(f"unknown key {quoted(key)}", hint or f"choose from {', '.join(known)}", (key,), key=True)


def read_part(read: Callable[[Any], T], value: Any, *at: str | int) -> T:
    """Read a value that lies at `at` below the one being validated."""
    try:
        return read(value)
    except Invalid as error:
        error.at = (*at, *error.at)
        raise
    except ShardlabError as error:
        raise Invalid(error.message, error.hint, at) from None


def read_list(read: Callable[[Any], T], value: Any, expected: str) -> tuple[T, ...]:
    if not isinstance(value, list | tuple):
        raise Invalid(f"expected {expected}, not {describe(value)}")
    return tuple([read_part(read, item, index) for index, item in enumerate(value)])


def read_by(read: Callable[[Any], Any], json_schema: dict[str, Any]) -> GetPydanticSchema:
    """Annotates a type that has several spellings. One function gives a plainer error than a union does."""
    validator = core_schema.no_info_plain_validator_function(lambda value: read_part(read, value))
    return GetPydanticSchema(lambda *_: validator.copy(), lambda *_: deepcopy(json_schema))


def words_schema(spellings: Mapping[str, object]) -> dict[str, Any]:
    """Editors complete from the enum; the pattern lets other cases and underscores through."""
    patterns = ("_*".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in canonical(s)) for s in spellings)
    return {
        "anyOf": [
            {"enum": list(dict.fromkeys(map(str, spellings.values())))},
            {"type": "string", "pattern": f"^_*({'|'.join(patterns)})_*$"},
        ]
    }


def one_of(what: str, *words: str, **aliases: str) -> GetPydanticSchema:
    spellings = {word: word for word in words} | aliases
    return read_by(lambda word: parse_choice(word, spellings, what), words_schema(spellings))


def whole(value: Any) -> Any:
    """`8.0` and `1e3` are integers, as they are to JSON Schema."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_size(value: Any) -> Size:
    if isinstance(value, str):
        sizes.parse(value)
        return value
    value = whole(value)
    if type(value) is not int:
        raise Invalid(f"expected a whole number or an expression over dims, not {describe(value)}")
    if abs(value) > MAX_SIZE:
        raise Invalid(f"this number is too large: the limit for a size is {MAX_SIZE:,}")
    return value


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise Invalid(f"too many dimensions: the limit is rank {MAX_RANK}")


def _read_extent(value: Any) -> Size:
    size = read_size(value)
    if isinstance(size, int) and size < 0:
        raise Invalid(f"a size cannot be negative, and this one is {size}")
    return size


def _read_shape(value: Any) -> tuple[Size, ...]:
    shape = read_list(_read_extent, value, "a list of sizes such as [2, 3]")
    check_rank(len(shape))
    return shape


def read_name(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        hint = "put quotes around it" if isinstance(value, Number) else None
        raise Invalid(f"expected a name, not {describe(value)}", hint)
    return value


def read_names(value: Any) -> tuple[str, ...]:
    return read_list(read_name, [value] if isinstance(value, str) else value, "a list of names")


def read_entry(value: Any) -> Entry:
    if isinstance(value, str | Number):
        return value
    return read_list(read_entry, value, "a name, a number or a list of those")


def _check_dim_names(dims: Any) -> Any:
    for name in dims if isinstance(dims, dict) else ():
        if not sizes.NAME.fullmatch(name):
            spaceless = ":" in name
            hint = "put a space after the colon" if spaceless else "use letters, digits and _, a letter first"
            raise Invalid(f"{quoted(name)} cannot name a dim", hint, (name,), key=True)
    return dims


def _read_text(value: Any) -> str:
    if not isinstance(value, str | Number):
        raise Invalid(f"expected text, not {describe(value)}", "put quotes around it")
    return str(value)


SIZE_SCHEMA = {"type": ["integer", "string"]}
ENTRY_SCHEMA = {"type": ["string", "number", "boolean", "array"]}
NAMES_SCHEMA = {"type": ["array", "string"], "items": {"type": "string"}}
DTYPE_SCHEMA = words_schema(DTYPES)

Text = Annotated[str, read_by(_read_text, {"type": ["string", "number"]})]
Name = Annotated[str, read_by(read_name, {"type": "string", "minLength": 1})]
Names = Annotated[tuple[str, ...], read_by(read_names, NAMES_SCHEMA)]
Flag = Annotated[bool, Field(strict=True)]
Count = Annotated[int, Field(strict=True, ge=0, lt=2**64), BeforeValidator(whole)]
PositiveCount = Annotated[int, Field(strict=True, ge=1), BeforeValidator(whole)]
Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Bytes = Annotated[int, read_by(parse_bytes, {"type": ["number", "string"], "minimum": 0})]
WrittenDType = Annotated[DType, read_by(parse_dtype, DTYPE_SCHEMA)]
WrittenSize = Annotated[Size, read_by(read_size, SIZE_SCHEMA)]
Dims = Annotated[dict[str, WrittenSize], BeforeValidator(_check_dim_names)]
Shape = Annotated[
    tuple[Size, ...],
    read_by(_read_shape, {"type": "array", "items": SIZE_SCHEMA | {"minimum": 0}, "maxItems": MAX_RANK}),
]
