"""Types for settings, declared once and used for TOML files, flags and error messages.

A field's `description` becomes its flag's help. Its `Expect` annotation supplies the text of the
error for an invalid value.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
)

from harness.base.errors import UserError
from harness.base.text import nearest

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Expect:
    """A description of a setting's valid values, and its placeholder in `--help`."""

    words: str
    metavar: str = "TEXT"


def where(is_valid: Callable[[Any], object]) -> AfterValidator:
    """Return a pydantic validator that accepts only the values for which `is_valid` is true."""

    def validate(value: Any) -> Any:
        if not is_valid(value):
            raise ValueError
        return value

    return AfterValidator(validate)


Text = Annotated[str, StringConstraints(pattern=r"\S"), Expect("text in quotes")]
Key = Annotated[Text, Expect("text in quotes", "KEY")]
Whole = Annotated[int, Field(ge=0), Expect("a whole number, 0 or more", "N")]
Count = Annotated[int, Field(ge=1), Expect("a whole number, 1 or more", "N")]
Fraction = Annotated[
    float, Field(gt=0, lt=1), Expect("a fraction between 0 and 1 (0.1 is 10%)", "FRACTION")
]
Seconds = Annotated[float, Field(gt=0), Expect("seconds, above 0", "SECONDS")]
EnvIds = Annotated[list[Text], Expect('a list such as ["CartPole-v1"]', "ID")]
ScoreRange = Annotated[tuple[float, float], Field(strict=False), where(lambda r: r[0] < r[1])]


class Keys(BaseModel):
    """The base class for a table of settings: immutable, strictly typed, with no unknown keys."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)


def validated(
    model: type[Model], values: Mapping[str, Any], describe_key: Callable[[str], str]
) -> Model:
    """Validate settings against a model, and raise a `UserError` that explains the first problem.

    `describe_key` says where the user gave a key, such as in a file or as a flag.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise UserError(
            _explain(model, values, list(error.errors()[0]["loc"]), describe_key)
        ) from None


def declared(annotation: Any) -> list[Any]:
    """List a type and all the types and annotations inside it.

    Outer types come before inner ones, and later annotations before earlier ones.
    """
    return [annotation, *(x for part in reversed(get_args(annotation)) for x in declared(part))]


def expectation(model: type[BaseModel], key: str) -> Expect:
    """Return the `Expect` annotation of one of a model's fields."""
    parts = declared(model.model_fields[key].rebuild_annotation())
    return next(part for part in parts if isinstance(part, Expect))


def _explain(
    model: type[BaseModel],
    values: Mapping[str, Any],
    path: list[Any],
    describe_key: Callable[[str], str],
) -> str:
    """Return the error message for the invalid value at `path`, descending into nested tables."""
    key, *subpath = path
    if key not in model.model_fields:
        return (
            f"{describe_key(key)} is not a known key. Did you mean "
            f"`{nearest(key, model.model_fields)}`?"
        )
    value, parts = values[key], declared(model.model_fields[key].annotation)
    table = next((part for part in parts if part in Keys.__subclasses__()), None)
    name = key
    # The value is a table of tables, such as [commands].
    if table and subpath and table is not parts[0]:
        value, name, subpath = value[subpath[0]], f"{key}.{subpath[0]}", subpath[1:]
    if table and subpath and isinstance(value, dict):
        if subpath[0] in table.model_fields and subpath[0] not in value:
            return f"{describe_key(name)} needs the key `{subpath[0]}`."
        return _explain(table, value, subpath, lambda inner: describe_key(f"{name}.{inner}"))
    return f"{describe_key(key)} must be {expectation(model, key).words}, not {values[key]!r}."
