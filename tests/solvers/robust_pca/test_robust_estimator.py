import pytest
from sklearn.utils.estimator_checks import check_estimator

from altmin.estimators import RobustPCA
from altmin.metrics import relative_error


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_passes_scikit_learn_checks():
    checks = check_estimator(RobustPCA(), on_skip=None)
    assert sum(check["status"] == "passed" for check in checks) > 30


def test_transform_ignores_outliers_and_missing_values(make_corrupted_matrix):
    X, truth, _ = make_corrupted_matrix((260, 100), missing_fraction=0.1)
    model = RobustPCA().fit(X[:200])
    assert model.rank_ == 4
    assert relative_error(model.inverse_transform(model.transform(X[200:])), truth[200:]) < 1e-7
