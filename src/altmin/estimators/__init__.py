"""scikit-learn estimators that wrap the solvers."""

from altmin.estimators.factors import NMF as NMF
from altmin.estimators.factors import RobustPCA as RobustPCA
from altmin.estimators.imputer import LowRankImputer as LowRankImputer
from altmin.estimators.multilabel import MultiLabelClassifier as MultiLabelClassifier
from altmin.estimators.regressor import ReducedRankRegressor as ReducedRankRegressor
