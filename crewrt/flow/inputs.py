"""Check the keywords and inputs from which a flow's first state is made."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from crewrt.definition import explain_stray, warn_user
from crewrt.errors import ConfigurationError

if TYPE_CHECKING:
    from crewrt.flow.flow import Flow


def aliases_of(field: FieldInfo) -> list[str]:
    choices = getattr(field.validation_alias, "choices", [field.validation_alias])
    names = (getattr(alias, "path", [alias])[0] for alias in (field.alias, *choices))
    return [name for name in names if isinstance(name, str)]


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
    return {*model.model_fields, *(alias for field in model.model_fields.values() for alias in aliases_of(field))}


def problems_with(flow: "Flow[Any]", inputs: Mapping[str, Any]) -> str:
    """What is wrong with these inputs, as far as can be told before the first state is put together."""
    try:
        if flow._state_model:
            flow._state_model.model_validate(inputs, by_name=True)
    except ValidationError as error:
        found = [each for each in error.errors() if each["loc"] and each["loc"][0] in inputs]
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in found[:10])
    return ""
