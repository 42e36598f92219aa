"""Tools for agents. __init__.pyi lists the names; each is imported on first use."""

from crewrt.lazy import export_lazily

__getattr__, __dir__, __all__ = export_lazily(__name__, __file__)
