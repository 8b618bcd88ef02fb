import os
from pathlib import Path

import pytest
from native import ROOT


@pytest.fixture(scope="session")
def public_data():
    """A folder of published configs, templates and tokenizers, which is not in the repository."""
    folder = Path(os.environ.get("BERTH_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("BERTH_TEST_DATA does not name a folder of published files")
    return folder
