"""From an exception to a report: which variable is misplaced, how it got there, and what to change."""

import sys
from collections.abc import Mapping
from typing import Any

from gpukit.report import Report


def explain(error: BaseException | None = None) -> Report | None:
    return None


def silent_mistakes(namespace: Mapping[str, Any], everything: bool = False) -> list[Report]:
    return []
