"""Read scenarios from YAML."""

import re
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from crewrt.errors import ConfigurationError
from crewrt.testing.scenario import SimulationScenario
from crewrt.yaml_files import MERGE, NULL, QUOTE_IT, TEXT, loading, read_text

_CHECKS = ("tools_called", "tools_not_called", "agents_reached", "says", "never_says")
_DATA_FIELDS = ("inputs", "context", "approve", "max_exchanges")


def load_scenarios(path: str | PathLike[str]) -> list[SimulationScenario]:
    """The file holds a list of scenarios, or named ones; either may stand below `scenarios:`."""
    with loading(str(path), read_text(Path(path))) as loader:
        scenarios: dict[str, SimulationScenario] = {}
        for name, node in _entries(loader.get_single_node()):
            try:
                scenario = SimulationScenario(**{"name": name, **_fields(loader, node)})
                if scenarios.setdefault(scenario.title, scenario) is not scenario:
                    raise ConfigurationError(f"An earlier scenario is named {scenario.title!r} too. Rename one.")
            except ConfigurationError as error:
                raise ConfigurationError(f"{path}, line {node.start_mark.line + 1}: {error}") from None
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
            fields[name] = loader.construct_object(value, deep=True)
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


def _field_name(key: yaml.Node) -> str:
    return re.sub(r"[\s-]+", "_", str(key.value).strip().lower())
