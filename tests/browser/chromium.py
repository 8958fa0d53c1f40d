"""Finding a browser."""

import os
import shutil
from pathlib import Path

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_NO_BROWSER = (
    "The browser tests need Chromium. Put it on PATH (`apt install chromium`), set GPUKIT_CHROMIUM to a Chromium or "
    "Chrome program, or run `python -m playwright install chromium`."
)


def find_chromium(playwright):
    if chosen := os.environ.get("GPUKIT_CHROMIUM"):
        return shutil.which(chosen) or pytest.fail(f"GPUKIT_CHROMIUM is {chosen}, which is no program.", pytrace=False)
    found = next(filter(None, map(shutil.which, _NAMES)), playwright.chromium.executable_path)
    return found if Path(found).exists() else pytest.fail(_NO_BROWSER, pytrace=False)
