"""Say which of the package's extras a feature needs, and how to install it."""

from importlib.util import find_spec

from crewrt.errors import ConfigurationError


def needs_extra(feature: str, extra: str, cause: object = None) -> str:
    because = f" ({cause})" if cause else ""
    return f"{feature} needs the `{extra}` extra{because}. In crewrt's folder, run: pip install '.[{extra}]'"


def require_extra(feature: str, extra: str, *modules: str) -> None:
    """Check that the modules are installed, without the cost of importing them."""
    for module in modules:
        if find_spec(module) is None:
            raise ConfigurationError(needs_extra(feature, extra, f"{module} is missing"))
