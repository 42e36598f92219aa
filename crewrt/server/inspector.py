"""The inspector page."""

from aiohttp import web


def add_inspector(app: web.Application) -> None: ...
