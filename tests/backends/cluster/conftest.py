import pytest

from benchmarks.backends.clusters import open_local_cluster


@pytest.fixture(scope="session")
def client():
    with open_local_cluster(2) as client:
        yield client
