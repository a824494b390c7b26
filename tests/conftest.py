import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    directory = os.environ.get("ALTMIN_DATA")
    if not directory:
        pytest.skip("real data: set ALTMIN_DATA to its folder")
    return Path(directory)
