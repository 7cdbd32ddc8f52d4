from collections.abc import Callable
from functools import cache

import pytest

from support.subject import Subject


@pytest.fixture(scope="session")
def subjects(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Subject]:
    """Makes each small checkpoint, and its oracle, once."""
    parent = tmp_path_factory.mktemp("checkpoints")
    return cache(lambda name: Subject(name, parent))
