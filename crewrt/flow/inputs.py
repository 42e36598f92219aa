"""Check the keywords and inputs from which a flow's first state is made."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from crewrt.definition import explain_stray, list_problems, warn_user
from crewrt.errors import ConfigurationError
from crewrt.runtime.copies import clone
from crewrt.runtime.equality import equal

if TYPE_CHECKING:
    from crewrt.flow.flow import Flow


def validated(flow: "Flow[Any]", earlier: dict[str, Any], inputs: dict[str, Any]) -> Any:
    """Only what was given has to be valid: defaults and what methods wrote never were."""
    model, values = flow._state_model, earlier | inputs
    if model is None:
        return values
    fields, given = model.model_fields, {*inputs, *flow._keywords}
    for name, field in fields.items():
        if not inputs.keys().isdisjoint(aliases := _aliases_of(field)):
            values.pop(name, None)
        elif not given.isdisjoint(aliases):  # a keyword is under its field's name by now
            given.add(name)
    checked = {key: v for key, v in values.items() if key in given or key not in fields or fields[key].is_required()}
    # What is still a default gives way to what a validator makes of it.
    kept = {key: values[key] for key in values.keys() - checked.keys() if not _is_default(values[key], fields[key])}
    try:
        return _built(model, checked, kept, earlier)
    except ValidationError as error:
        raise ConfigurationError(f"The state of {flow.run_name} is not valid. {list_problems(error)}") from None


def _built(model: type[BaseModel], checked: dict[str, Any], kept: dict[str, Any], earlier: dict[str, Any]) -> BaseModel:
    """Validators see the kept values, but change one only where the inputs make a difference to it."""
    try:
        state = model.model_validate(kept | checked, by_name=True)
    except Exception:
        if not kept or _as_it_was(model, earlier) is not None:
            raise
        return model.model_validate(checked, by_name=True).model_copy(update=kept)
    changed = [name for name, value in kept.items() if not equal(getattr(state, name), value)]
    # Twice, as a validator that salts or encrypts would seem to depend on the inputs.
    if changed and (one := _as_it_was(model, earlier)) and (other := _as_it_was(model, earlier)):
        for name in changed:
            if equal(before := getattr(one, name), getattr(other, name)) and not equal(before, getattr(state, name)):
                del kept[name]
    return state.model_copy(update=kept)


def _as_it_was(model: type[BaseModel], earlier: dict[str, Any]) -> BaseModel | None:
    """None if the validators do not take what they have converted once, or what a method wrote."""
    fields = model.model_fields
    values = {key: v for key, v in earlier.items() if key not in fields or not _is_default(v, fields[key])}
    with suppress(Exception):
        return model.model_validate(clone(values), by_name=True)
    return None


def _is_default(value: Any, field: FieldInfo) -> bool:
    return equal(value, field.default) or (field.default_factory is type(value) and value in ([], {}, set()))


def _aliases_of(field: FieldInfo) -> list[str]:
    return [alias for alias in (field.alias, field.validation_alias) if isinstance(alias, str)]


def check_keywords(flow: "Flow[Any]", values: Mapping[str, Any], settings: Collection[str]) -> None:
    """Any keyword is a value of a dict state, unless the value shows that it was meant as a setting."""
    fields = _field_names(flow)
    for name, value in values.items():
        if fields is not None and name not in fields:
            warn_user(explain_stray(flow.run_name, name, value, {*fields, *settings}))
        elif fields is None and (value is True or type(value).__name__ in ("Budget", "CheckpointConfig")):
            explain_stray(flow.run_name, name, value, settings)  # raises for a misspelt guard


def check_input_names(flow: "Flow[Any]", inputs: Mapping[str, Any]) -> None:
    """A typed state drops other inputs, so one that is nearly a field's name is refused."""
    if (fields := _field_names(flow)) is None or any(method.parameter for method in flow._graph.starts):
        return
    for name in inputs.keys() - fields - {"message"}:
        if meant := get_close_matches(str(name).lower()[:200], fields - inputs.keys(), n=1, cutoff=0.8):
            raise ConfigurationError(f"The state of {flow.run_name} has no field {name!r}. Did you mean {meant[0]!r}?")


def _field_names(flow: "Flow[Any]") -> set[str] | None:
    """None if the state takes any name."""
    model = flow._state_model
    if model is None or model.model_config.get("extra") == "allow":
        return None
    return {*model.model_fields, *(alias for field in model.model_fields.values() for alias in _aliases_of(field))}


def problems_with(flow: "Flow[Any]", inputs: Mapping[str, Any]) -> str:
    """What is wrong with these inputs, as far as can be told before the first state is put together."""
    try:
        if flow._state_model:
            flow._state_model.model_validate(inputs, by_name=True)
    except ValidationError as error:
        found = [each for each in error.errors() if each["loc"] and each["loc"][0] in inputs]
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in found[:10])
    return ""
