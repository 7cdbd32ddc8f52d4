from collections.abc import Iterator

import pytest
from text_probe import Probe


@pytest.fixture
def probe() -> Iterator[Probe]:
    with Probe() as running:
        yield running
