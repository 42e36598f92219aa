"""Put a typed state together from defaults, what was saved and what was given."""

from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from crewrt.definition import list_problems
from crewrt.errors import ConfigurationError
from crewrt.flow.inputs import aliases_of
from crewrt.runtime.copies import clone
from crewrt.runtime.equality import equal

if TYPE_CHECKING:
    from crewrt.flow.flow import Flow

Values = dict[str, Any]


def validated(flow: "Flow[Any]", earlier: Values, saved: Collection[str], inputs: Values) -> Any:
    """A field is validated only if it was given: defaults and what methods wrote never were."""
    model, values = flow._state_model, earlier | inputs
    if model is None:
        return values
    fields, given = model.model_fields, set(inputs)
    for name, field in fields.items():
        names = {name, *aliases_of(field)}
        if name not in inputs and not names.isdisjoint(inputs):
            values.pop(name, None)
        elif name not in saved and (field.is_required() or not names.isdisjoint(flow._keywords)):
            given.add(name)
    checked = {key: value for key, value in values.items() if key in given or key not in fields}
    # What is still a default gives way to what a validator makes of it.
    kept = {key: values[key] for key in values.keys() - checked.keys() if not _is_default(values[key], fields[key])}
    try:
        state = _with_valid_fields(_without_rules(model), checked, kept)
        return state if type(state) is model else _under_rules(model, state, kept, earlier)
    except ValidationError as error:
        raise ConfigurationError(f"The state of {flow.run_name} is not valid. {list_problems(error)}") from None


@lru_cache(maxsize=256)
def _without_rules(model: type[BaseModel]) -> type[BaseModel]:
    """Its `model_post_init` and after-validators do nothing, so that they can run on the values that it really gets."""
    validators = model.__pydantic_decorators__.model_validators
    idle: Values = {name: lambda self: self for name, each in validators.items() if each.info.mode == "after"}
    if model.__pydantic_post_init__:
        idle["model_post_init"] = lambda self, context: None
    return type(model.__name__, (model,), {**idle, "__module__": model.__module__}) if idle else model


def _with_valid_fields(model: type[BaseModel], checked: Values, kept: Values) -> BaseModel:
    try:
        state = model.model_validate(kept | checked, by_name=True)
    except Exception as error:  # a field may not take what it has converted once, or what a method wrote
        places = [each["loc"][:1] for each in error.errors()] if isinstance(error, ValidationError) else [()]
        if all(place and place[0] not in kept for place in places):
            raise
        needed = {name: value for name, value in kept.items() if model.model_fields[name].is_required()}
        state = model.model_validate(needed | checked, by_name=True)
    return state.model_copy(update=kept)


def _under_rules(model: type[BaseModel], state: BaseModel, kept: Values, earlier: Values) -> BaseModel:
    """They change a kept value only where the inputs make a difference to it: a total follows, a start is not reset."""
    before, untouched = None, clone(kept)
    with suppress(Exception):  # without the inputs, it may not be a whole or a valid state
        before = model.model_validate(model.model_construct(**clone(earlier))) if kept.keys() - {"id"} else None
    object.__setattr__(state, "__class__", model)
    state.model_post_init(None)
    state = model.model_validate(state)  # of an instance, the fields are not validated again
    if before is None:
        return state
    return state.model_copy(
        update={name: value for name, value in untouched.items() if equal(getattr(before, name), getattr(state, name))}
    )


def _is_default(value: Any, field: FieldInfo) -> bool:
    return equal(value, field.default) or (field.default_factory is type(value) and value in ([], {}, set()))
