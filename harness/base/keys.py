"""Keys of TOML tables, declared once for files, flags and errors.

A key's `description` is its flag's help, and its `Expect` is what an error says it must be.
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
    """What a value must be, in a user's words, and how `--help` stands for it."""

    words: str
    metavar: str = "TEXT"


def where(is_valid: Callable[[Any], object]) -> AfterValidator:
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
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)


def validated(model: type[Model], values: Mapping[str, Any], place: Callable[[str], str]) -> Model:
    """`place` says where a key was given."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(model, values, list(error.errors()[0]["loc"]), place)) from None


def declared(annotation: Any) -> list[Any]:
    """A type and all that is inside it, outermost first, and the last annotation first."""
    return [annotation, *(x for part in reversed(get_args(annotation)) for x in declared(part))]


def expectation(model: type[BaseModel], key: str) -> Expect:
    parts = declared(model.model_fields[key].rebuild_annotation())
    return next(part for part in parts if isinstance(part, Expect))


def _explain(
    model: type[BaseModel], values: Mapping[str, Any], path: list[Any], place: Callable[[str], str]
) -> str:
    key, *below = path
    if key not in model.model_fields:
        return (
            f"{place(key)} is not a known key. Did you mean `{nearest(key, model.model_fields)}`?"
        )
    value, parts = values[key], declared(model.model_fields[key].annotation)
    table = next((part for part in parts if part in Keys.__subclasses__()), None)
    name = key
    if table and below and table is not parts[0]:  # a table of tables
        value, name, below = value[below[0]], f"{key}.{below[0]}", below[1:]
    if table and below and isinstance(value, dict):
        if below[0] in table.model_fields and below[0] not in value:
            return f"{place(name)} needs the key `{below[0]}`."
        return _explain(table, value, below, lambda inner: place(f"{name}.{inner}"))
    return f"{place(key)} must be {expectation(model, key).words}, not {values[key]!r}."
