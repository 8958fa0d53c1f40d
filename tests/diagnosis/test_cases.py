import re
from pathlib import Path

import pytest

from gpukit.diagnosis.findings import Kind
from tests.diagnosis.scoring import load, mark

CASES = load()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(kernel, case):
    if not case.can_run:
        pytest.skip("needs another number of GPUs, or computed values")
    if any("from transformers" in cell for cell in case.cells):
        pytest.importorskip("transformers")
    log = []
    missed = [name for name, held in mark(kernel, case, log.append).items() if not held]
    assert not missed, "\n".join(log)


def test_every_kind_has_a_section_in_the_docs():
    text = (Path(__file__).parents[2] / "docs" / "mistakes.md").read_text(encoding="utf-8")
    assert re.findall(r"(?m)^## (.*)", text) == list(Kind)


def test_every_cause_has_a_case():
    tested_elsewhere = {Kind.OUT_OF_MEMORY, Kind.MIXED_DEVICES, Kind.UNEXPLAINED}
    tested_elsewhere |= {kind for kind in Kind if "mps" in kind}
    assert {kind for case in CASES for kind in case.kind.split(", ")} - {"none"} == set(Kind) - tested_elsewhere
