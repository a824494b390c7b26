import pytest

from altmin import synthetic
from altmin.operators import RankOne


@pytest.fixture(params=["gaussian", "rank_one"], scope="session")
def generate_problem(request):
    def generate_measurements(shape=(20, 16), rank=2, **options):
        if request.param == "gaussian":
            return synthetic.sensing(shape, rank, **options)
        left, right, y, truth = synthetic.rank_one_sensing(shape, rank, **options)
        return RankOne(left, right), y, truth

    return generate_measurements
