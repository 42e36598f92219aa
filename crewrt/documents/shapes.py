"""Let a JSON Schema stand where a pydantic model does."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

from pydantic import BaseModel, RootModel, model_validator

from crewrt.errors import ConfigurationError


class Shaped(RootModel[Any]):
    """Plain data that fits a JSON Schema."""


def as_model(given: Any) -> type[BaseModel] | None:
    if given is None or (isinstance(given, type) and issubclass(given, BaseModel)):
        return given
    if not isinstance(given, Mapping):
        raise ConfigurationError("response_format takes a pydantic model class, or a JSON Schema as a dict.")
    from jsonschema import SchemaError
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry

    # OpenAI's wrappers would otherwise pass as schemas that allow anything.
    given = given.get("json_schema", given)
    schema = deepcopy(dict(given.get("schema", given)))
    checker = validator_for(schema)
    try:
        checker.check_schema(schema)
    except SchemaError as error:
        raise ConfigurationError(f"response_format is not a valid JSON Schema: {error.message}") from None
    validator = checker(schema, registry=Registry())  # an empty registry fetches no $ref from the network

    class Digest(Shaped):
        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return deepcopy(schema)

        @model_validator(mode="after")
        def _check(self) -> Self:
            if error := best_match(validator.iter_errors(self.root)):
                raise ValueError(f"{error.json_path}: {error.message[-300:]}")
            return self

    return Digest
