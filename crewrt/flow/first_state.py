"""Put a typed state together from defaults, what was saved and what was given."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from crewrt.definition import list_problems
from crewrt.errors import ConfigurationError
from crewrt.flow.inputs import aliases_of
from crewrt.runtime.copies import clone
from crewrt.runtime.equality import equal

if TYPE_CHECKING:
    from crewrt.flow.flow import Flow

Values = dict[str, Any]


def unvalidated(model: type[BaseModel], values: Values) -> BaseModel:
    """The state before a kickoff, when the inputs that its `model_post_init` may need are still to come."""
    state = _without_rules(model).model_construct(**values)
    object.__setattr__(state, "__class__", model)
    return state


def validated(flow: "Flow[Any]", earlier: Values, saved: Collection[str], inputs: Values) -> Any:
    """A field is validated only if it was given: defaults and what methods wrote never were."""
    model, values = flow._state_model, earlier | inputs
    if model is None:
        return values
    fields, given, preset = model.model_fields, set(inputs), set(flow._keywords)
    if isinstance(flow._initial, BaseModel):  # it has been through its validators, as a saved state has
        saved = {*saved, *(vars(flow._initial).keys() - preset)}
    preset.update(flow._initial if isinstance(flow._initial, dict) else ())
    for name, field in fields.items():
        names = {name, *aliases_of(field)}
        if name not in inputs and not names.isdisjoint(inputs):
            values.pop(name, None)
        elif name not in saved and (field.is_required() or not names.isdisjoint(preset)):
            given.add(name)
    checked = {key: value for key, value in values.items() if key in given or key not in fields}
    rest = {key: value for key, value in values.items() if key not in checked}
    # What is still a default gives way to what a validator makes of it.
    kept = {key: value for key, value in rest.items() if not _is_default(value, fields[key])}
    try:
        state = _with_valid_fields(_without_rules(model), checked, kept)
        if type(state) is model:
            return state
        return _under_rules(model, state, {key: rest[key] for key in rest.keys() & saved}, earlier)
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


@lru_cache(maxsize=256)
def _rules(model: type[BaseModel]) -> Callable[[BaseModel], BaseModel]:
    """Its after-validators alone."""
    validators = model.__pydantic_decorators__.model_validators.values()
    rules = [AfterValidator(each.func) for each in validators if each.info.mode == "after"]
    return TypeAdapter(Annotated[Any, None, *rules]).validate_python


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


def _under_rules(model: type[BaseModel], state: BaseModel, saved: Values, earlier: Values) -> BaseModel:
    """They change a saved value only where the inputs make a difference: a total follows, a quota is not refilled."""
    saved, trials = clone(saved), []
    with suppress(Exception):  # without the inputs, it may not be a whole or a valid state
        # Twice, or a time or a random id would seem to depend on the inputs.
        trials = [vars(_rules(model)(model.model_construct(**clone(earlier)))) for _ in range(2 if saved else 0)]
    object.__setattr__(state, "__class__", model)
    state.model_post_init(None)
    state = _rules(model)(state)
    values = vars(state)
    for name, value in saved.items() if trials else ():
        if equal(trials[0][name], values[name]) or not equal(trials[0][name], trials[1][name]):
            values[name] = value
    for name in [name for name in values if isinstance(getattr(model, name, None), cached_property)]:
        del values[name]  # a rule has read it, and it would be saved as a field
    return state


def _is_default(value: Any, field: FieldInfo) -> bool:
    return equal(value, field.default) or (field.default_factory is type(value) and value in ([], {}, set()))
