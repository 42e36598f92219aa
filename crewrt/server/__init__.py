"""Serve agents, crews and flows over HTTP, or stream a run from any web framework. __init__.pyi lists the names."""

from crewrt.lazy import export_lazily

__getattr__, __dir__, __all__ = export_lazily(__name__, __file__)
