"""What a guardrail or callback has done to an answer, as a record from which a resume does it again.

A structure's validators have run once, and its JSON may hide or rename fields, so an edit never goes through either.
"""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from crewrt.agents.output import Output
from crewrt.errors import CheckpointError
from crewrt.runtime.codec import pack, parts_of, unpack
from crewrt.runtime.copies import clone
from crewrt.runtime.equality import equal, exactly
from crewrt.runtime.scope import Scope

Edit = dict[str, Any]
"""Any of a new `raw`, a whole new `structure`, and new `fields` of a model."""


class Watch:
    """Make it before user code gets the output."""

    def __init__(self, output: Output, scope: Scope) -> None:
        self._raw, self._structure = output.raw, clone(output.structure)
        self._is_stored = scope.run.journal.claim is not None

    def edit_in(self, output: Output) -> Edit:
        edit: Edit = {} if output.raw == self._raw else {"raw": output.raw}
        old, new = self._structure, output.structure
        if exactly(equal, old, new):
            return edit
        if isinstance(new, BaseModel) and type(new) is type(old):
            earlier, parts = parts_of(old) or {}, parts_of(new) or {}
            changed = {name: part for name, part in parts.items() if not exactly(equal, earlier.get(name), part)}
            with suppress(CheckpointError):  # a field that only pydantic knows is stored with its model
                return edit | {"fields": self._kept(changed)}
        return edit | {"structure": self._kept(new)}

    def _kept(self, value: Any) -> Any:
        return pack(value, "The edited answer") if self._is_stored else clone(value)


def make_edit(output: Output, edit: Edit, scope: Scope) -> None:
    read = clone if scope.run.journal.claim is None else unpack
    output.raw = edit.get("raw", output.raw)
    if "structure" in edit:
        output.set_structure(read(edit["structure"]))
    elif "fields" in edit and output.pydantic is not None:
        output.pydantic = output.pydantic.model_copy(update=read(edit["fields"]))
