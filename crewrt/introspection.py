"""Read users' functions, whose annotations may name what only a type checker imports, or what is defined later."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def annotations_of(function: Callable[..., Any]) -> dict[str, Any]:
    return get_annotations(function, format=Format.FORWARDREF)
