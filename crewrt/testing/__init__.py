"""Models for tests, and a simulator that plays a user against an agent. __init__.pyi lists the names."""

from crewrt.lazy import export_lazily

__getattr__, __dir__, __all__ = export_lazily(__name__, __file__)
