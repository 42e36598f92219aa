"""Make events from the runtime's own values, at a tenth of the cost of `model_construct`."""

from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

if TYPE_CHECKING:
    from crewrt.events.base import BaseEvent

_new = object.__new__
_set_values, _set_fields_set, _set_extra, _set_private = (
    vars(BaseModel)[slot].__set__
    for slot in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


class Template:
    __slots__ = ("_cls", "_names", "defaults")

    def __init__(self, cls: "type[BaseEvent]") -> None:
        self._cls, self._names = cls, set(cls.model_fields)
        self.defaults: dict[str, Any] = {
            name: None if field.is_required() else field.get_default(call_default_factory=True)
            for name, field in cls.model_fields.items()
        }

    def build(self, values: dict[str, Any]) -> "BaseEvent":
        """`values` are laid over `defaults` already. They are neither validated nor copied."""
        event = _new(self._cls)
        _set_values(event, values)
        _set_fields_set(event, self._names)
        _set_extra(event, None)
        _set_private(event, None)
        return event


template_of = cache(Template)
