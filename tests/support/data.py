"""Where the published test data is. It is not in the repository, and may be missing."""

import os
from pathlib import Path

from support.server import REPOSITORY

DATA = Path(os.environ.get("TANDEM_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
