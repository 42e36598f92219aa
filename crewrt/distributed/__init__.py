"""Run agents, crews and flows on a fleet of workers, with Temporal and PostgreSQL. __init__.pyi lists the names."""

from crewrt.lazy import export_lazily

__getattr__, __dir__, __all__ = export_lazily(__name__, __file__)
