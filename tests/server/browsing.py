"""Headless Chromium, and a page that notes what goes wrong in it."""

import os
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright

NO_BACKGROUND_TRAFFIC = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@asynccontextmanager
async def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CREWRT_FULL_TESTS") else pytest.skip)("There is no Chromium on PATH.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=NO_BACKGROUND_TRAFFIC)
        try:
            yield browser
        finally:
            await browser.close()


@asynccontextmanager
async def visiting(browser, url, run_id=None, *, tolerating=(), **options):
    """Fails if a request left `url`, or if the console has an error with none of the `tolerating` texts in it."""
    page, requested, errors = await browser.new_page(**options), [], []
    page.set_default_timeout(15_000)
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    try:
        await page.goto(url + (f"#/runs/{run_id}" if run_id else ""))
        yield page
    finally:
        await page.close()
        assert [error for error in errors if not any(text in error for text in tolerating)] == []
    assert [each for each in requested if not each.startswith(url)] == []
