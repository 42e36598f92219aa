"""Business rules as Markdown in git: drafted, reviewed, published and searched. __init__.pyi lists the names."""

from crewrt.lazy import export_lazily

__getattr__, __dir__, __all__ = export_lazily(__name__, __file__)
