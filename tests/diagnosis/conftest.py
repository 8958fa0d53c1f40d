import pytest

from tests.diagnosis.scoring import quiet_shell


@pytest.fixture(scope="module")
def kernel():
    """One shell for a whole file; `scoring.run` empties it."""
    with quiet_shell() as shell:
        yield shell
