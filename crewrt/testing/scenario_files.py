"""Read scenarios from YAML."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from crewrt.errors import ConfigurationError
from crewrt.testing.scenario import SimulationScenario
from crewrt.yaml_files import MERGE, NULL, QUOTE_IT, TEXT, check_uncut, loading, read_text

_CHECKS = ("tools_called", "tools_not_called", "agents_reached", "says", "never_says")
_DATA_FIELDS = ("inputs", "context", "approve", "max_exchanges")


def load_scenarios(path: str | PathLike[str]) -> list[SimulationScenario]:
    """The file holds a list of scenarios, or named ones; either may stand below `scenarios:`."""
    text = read_text(Path(path))
    lines = text.splitlines()
    with loading(str(path), text) as loader:
        scenarios: dict[str, SimulationScenario] = {}
        for name, node in _entries(loader.get_single_node()):
            try:
                scenario = SimulationScenario(**{"name": name, **_fields(loader, node)})
                if scenarios.setdefault(scenario.title, scenario) is not scenario:
                    raise ConfigurationError(f"An earlier scenario is named {scenario.title!r} too. Rename one.")
            except ConfigurationError as error:
                raise ConfigurationError(f"{path}, line {node.start_mark.line + 1}: {error}") from None
            for key, value in _pairs_in(node):
                if key.value not in ("approve", "max_exchanges"):
                    check_uncut(str(path), lines, key, value)
    if not scenarios:
        raise ConfigurationError(f"{path} holds no scenario. Start one with the line '- opening_query: Hello'.")
    return list(scenarios.values())


def _entries(root: yaml.Node | None) -> list[tuple[str, yaml.Node]]:
    if isinstance(root, yaml.SequenceNode):
        return [("", item) for item in root.value]
    if not isinstance(root, yaml.MappingNode):
        return []
    keys = [_field_name(key) for key, _ in root.value]
    if "opening_query" in keys:
        return [("", root)]
    if keys == ["scenarios"]:
        return _entries(root.value[0][1])
    return [(str(key.value), value) for key, value in root.value]


def _fields(loader: Any, node: yaml.Node) -> dict[str, Any]:
    if not isinstance(node, yaml.MappingNode):
        raise ConfigurationError("Expected a scenario: lines such as 'opening_query: Hello', indented alike.")
    for name, count in Counter(_field_name(key) for key, _ in node.value if key.tag != MERGE).items():
        if count > 1:  # YAML would keep the last, and drop a check
            raise ConfigurationError(f"The scenario has {name} twice. Make one list of them.")
    merged = yaml.MappingNode(node.tag, list(node.value))
    loader.flatten_mapping(merged)
    fields = {}
    for key, value in merged.value:
        name = _field_name(key)
        if name not in _DATA_FIELDS:
            _keep_as_written(name, value)
        if value.tag != NULL:
            written = _data_as_written(name, value) if name in ("inputs", "context") else value
            fields[name] = loader.construct_object(written, deep=True)
        elif name in _CHECKS:
            raise ConfigurationError(f"{name} is empty, so it would check nothing. Put text with a # in quotes.")
    return fields


def _keep_as_written(name: str, value: yaml.Node) -> None:
    """`never_says: [no, 0042]` means those very texts."""
    for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
        if not isinstance(item, yaml.ScalarNode):
            raise ConfigurationError(f"{name} must be text, but YAML reads a list or mapping there. {QUOTE_IT}")
        if item.value:
            item.tag = TEXT
    for left, right in pairwise(value.value if isinstance(value, yaml.SequenceNode) else ()):
        is_close = left.end_mark.index + 1 == right.start_mark.index and not (left.style or right.style)
        if is_close and left.value[-1:].isdigit() and right.value[:1].isdigit():
            raise ConfigurationError(
                f"YAML would split '{left.value},{right.value}' in {name} at its comma. Put it in quotes, or put a "
                "space after the comma."
            )


def _data_as_written(name: str, node: Any) -> Any:
    """A copy, as an alias may share it. Inputs are text for prompts, but code reads a context, where 'no' is true."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_data_as_written(name, item) for item in node.value])
    if isinstance(node, yaml.MappingNode):
        return yaml.MappingNode(node.tag, [tuple(_data_as_written(name, each) for each in pair) for pair in node.value])
    kind = node.tag.rpartition(":")[2]
    if kind not in ("bool", "int", "float", "timestamp"):
        return node
    read = SafeConstructor().construct_object(node)
    if str(read).lower() == node.value.lower():
        return node
    if name == "inputs":
        return yaml.ScalarNode(TEXT, node.value)
    if kind in ("bool", "int"):
        raise ConfigurationError(f"YAML would read {node.value} in {name} as {read}. Write that, or put it in quotes.")
    return node


def _pairs_in(node: yaml.Node) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Each key with its value, at any depth."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield key, value
            yield from _pairs_in(value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _pairs_in(item)


def _field_name(key: yaml.Node) -> str:
    return re.sub(r"[\s-]+", "_", str(key.value).strip().lower())
