"""Work on documents that are too long for one model call."""

from crewrt.lazy import export_lazily

__getattr__, __dir__, __all__ = export_lazily(__name__, __file__)
