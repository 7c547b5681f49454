"""End-to-end benchmarks of common jobs on difficult tables, each against the closest peer workflow."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import (
    ElasticNet,
    ElasticNetCV,
    GammaRegressor,
    Lasso,
    LassoCV,
    LinearRegression,
    LogisticRegression,
    Ridge,
    RidgeCV,
)
from sklearn.model_selection import learning_curve, validation_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, SplineTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from benchmarks.harness import generate_autoregressive_features, make_table
from benchmarks.job_peers import (
    make_cross_validation_peer,
    make_curve_call,
    make_glmnet_peer,
    make_logistic_search_peer,
    make_search_peer,
    make_sklearn_peer,
    make_training_call,
    register_job_benchmark,
)


def generate_class_labels(features, class_count, rng):
    """Sample text labels of `class_count` classes from a random multinomial logit model of `features`."""
    scores = StandardScaler().fit_transform(features) @ rng.normal(0, 0.3, (features.shape[1], class_count))
    return np.array([f"class {k}" for k in range(class_count)])[
        (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    ]


def make_scaled_pipeline(*steps):
    """Return a scikit-learn pipeline that standardises the features before `steps`."""
    return make_pipeline(StandardScaler(), *steps)


@register_job_benchmark("correlated lasso")
def make_correlated_lasso_job(rng):
    """Generate data from `rng` for a lasso penalty search on highly correlated features.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    glmnet or `LassoCV`.
    """
    features, signal = generate_autoregressive_features(20_000, 300, rng, 0.99)
    y = signal + rng.normal(size=len(signal))
    return (
        "lasso search, 20,000 × 300, neighbours correlated 0.99",
        make_training_call(make_table(features, y=y), model={"penalty": "lasso"}),
        make_glmnet_peer(features, y)
        or make_search_peer(lambda lambdas, splits: LassoCV(alphas=lambdas, cv=splits), Lasso, features, y),
    )


@register_job_benchmark("elastic net")
def make_elastic_net_job(rng):
    """Generate data from `rng` for an elastic net penalty search.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    glmnet or `ElasticNetCV`.
    """
    features, signal = generate_autoregressive_features(5_000, 500, rng)
    y = signal + rng.normal(size=len(signal))
    return (
        "elastic net search, 5,000 × 500",
        make_training_call(make_table(features, y=y), model={"penalty": "elastic_net"}),
        make_glmnet_peer(features, y, l1_ratio=0.5)
        or make_search_peer(
            lambda lambdas, splits: ElasticNetCV(alphas=lambdas, cv=splits), ElasticNet, features, y
        ),
    )


@register_job_benchmark("default logistic")
def make_default_logistic_job(rng):
    """Generate data from `rng` for a cross-validated unpenalised logistic regression.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    features, signal = generate_autoregressive_features(30_000, 30, rng)
    y = 2 * signal + rng.logistic(size=len(signal)) > 0
    peer_estimator = make_scaled_pipeline(LogisticRegression(C=np.inf, solver="newton-cholesky"))
    return (
        "logistic, 5 folds, 30,000 × 30",
        make_training_call(make_table(features, y=y)),
        make_cross_validation_peer(peer_estimator, features, y),
    )


@register_job_benchmark("gamma")
def make_gamma_job(rng):
    """Generate data from `rng` for a cross-validated gamma regression.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    features, signal = generate_autoregressive_features(40_000, 20, rng)
    y = rng.gamma(2, np.exp(signal))
    return (
        "gamma, 5 folds, 40,000 × 20",
        make_training_call(make_table(features, y=y), model={"family": "gamma"}),
        make_cross_validation_peer(
            make_scaled_pipeline(GammaRegressor(alpha=0, solver="newton-cholesky")), features, y
        ),
    )


@register_job_benchmark("rare class")
def make_rare_class_job(rng):
    """Generate data from `rng` for a logistic ridge penalty search on imbalanced classes.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    features, signal = generate_autoregressive_features(100_000, 30, rng)
    y = signal + rng.logistic(size=len(signal)) > 6
    return (
        f"logistic ridge search, 100,000 × 30, {y.mean():.1%} positive",
        make_training_call(make_table(features, y=y), model={"penalty": "ridge"}),
        make_logistic_search_peer(features, y, "newton-cholesky"),
    )


def _generate_categorical_data(row_count, level_counts, rng):
    """Generate `row_count` rows of five numeric features and a long-tailed category per `level_counts` entry.

    Return a function that builds Fitwell's table given the target column, the noiseless linear predictor, and
    the peer's pandas frame and encoder. The peer does not pool rare levels, so the jobs set `min_level_rows`
    to 1.
    """
    features, signal = generate_autoregressive_features(row_count, 5, rng)
    category_columns = {}
    for level_count in level_counts:
        frequencies = 1 / np.arange(5, 5 + level_count)
        codes = rng.choice(level_count, row_count, p=frequencies / frequencies.sum())
        category_columns[f"c{level_count}"], signal = (
            np.char.mod("level %d", codes),
            signal + rng.normal(0, 0.5, level_count)[codes],
        )
    frame = (
        pd.DataFrame(features)
        .add_prefix("x")
        .assign(**category_columns)
        .astype(dict.fromkeys(category_columns, "category"))
    )
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), list(category_columns)),
        remainder=StandardScaler(),
        sparse_threshold=1,
    )
    return partial(make_table, features, **category_columns), signal, frame, encoder


@register_job_benchmark("levels squares")
def make_categorical_least_squares_job(rng):
    """Generate data from `rng` for a least squares fit with high-cardinality categories.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    build_table, signal, frame, encoder = _generate_categorical_data(200_000, (20, 300, 3_000), rng)
    y = signal + rng.normal(size=len(signal))
    return (
        "least squares, holdout, 200,000 rows, 3,320 levels",
        make_training_call(build_table(y=y), min_level_rows=1),
        make_cross_validation_peer(make_pipeline(encoder, LinearRegression()), frame, y),
    )


@register_job_benchmark("levels logistic")
def make_categorical_logistic_job(rng):
    """Generate data from `rng` for a ridge logistic regression with high-cardinality categories.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    build_table, signal, frame, encoder = _generate_categorical_data(200_000, (20, 300, 3_000), rng)
    y = signal + rng.logistic(size=len(signal)) > 0
    peer_estimator = make_pipeline(
        encoder, LogisticRegression(C=1 / (len(y) * 1e-5), solver="newton-cg", tol=1e-6)
    )
    return (
        "logistic ridge, holdout, 200,000 rows, 3,320 levels",
        make_training_call(build_table(y=y), model={"penalty": "ridge", "lambda": 1e-5}, min_level_rows=1),
        make_cross_validation_peer(peer_estimator, frame, y),
    )


@register_job_benchmark("levels search")
def make_categorical_search_job(rng):
    """Generate data from `rng` for a default logistic fit with perfectly separated rare levels.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer, a
    scikit-learn ridge search.
    """
    build_table, signal, frame, encoder = _generate_categorical_data(30_000, (10, 50, 1_000), rng)
    y = signal + rng.logistic(size=len(signal)) > 0
    return (
        "default logistic, separated, 30,000 rows, 1,060 levels",
        make_training_call(build_table(y=y), min_level_rows=1),
        make_logistic_search_peer(frame, y, "newton-cg", encoder),
    )


@register_job_benchmark("missing")
def make_missing_values_job(rng):
    """Generate data from `rng` for a least squares fit with 10% missing values.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn with imputation.
    """
    features, signal = generate_autoregressive_features(100_000, 50, rng)
    features[rng.random(features.shape) < 0.1] = np.nan
    y, peer_estimator = (
        signal + rng.normal(size=len(signal)),
        make_pipeline(SimpleImputer(add_indicator=True), Ridge(1e-9)),
    )
    return (
        "least squares, holdout, 100,000 × 50, 10% missing",
        make_training_call(make_table(features, y=y)),
        make_cross_validation_peer(peer_estimator, features, y),
    )


@register_job_benchmark("wide ridge")
def make_wide_ridge_job(rng):
    """Generate data from `rng` for a ridge penalty search with more columns than rows.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    `RidgeCV`.
    """
    features, signal = generate_autoregressive_features(400, 4_000, rng)
    y = signal + rng.normal(size=len(signal))
    return (
        "ridge search, 400 × 4,000 (the peer leaves one out, from one decomposition)",
        make_training_call(make_table(features, y=y)),
        make_search_peer(
            lambda lambdas, _: RidgeCV(len(y) * lambdas),
            lambda lambda_: Ridge(len(y) * lambda_),
            features,
            y,
        ),
    )


@register_job_benchmark("wide logistic")
def make_wide_logistic_job(rng):
    """Generate data from `rng` for a logistic lasso penalty search with more columns than rows.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    glmnet. The peer's function is None if glmnet is not installed.
    """
    features, signal = generate_autoregressive_features(300, 5_000, rng)
    y = 3 * signal + rng.logistic(size=len(signal)) > 0
    return (
        "logistic lasso search, 300 × 5,000",
        make_training_call(make_table(features, y=y), model={"penalty": "lasso"}),
        make_glmnet_peer(features, y, family="binomial"),
    )


@register_job_benchmark("wide elastic net")
def make_wide_elastic_net_job(rng):
    """Generate data from `rng` for a logistic elastic net search that is nearly a ridge, on a wide table.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    glmnet. The peer's function is None if glmnet is not installed.
    """
    features, signal = generate_autoregressive_features(200, 2_000, rng)
    y = 3 * signal + rng.logistic(size=len(signal)) > 0
    return (
        "logistic elastic net search, l1_ratio 0.01, 200 × 2,000",
        make_training_call(make_table(features, y=y), model={"penalty": "elastic_net", "l1_ratio": 0.01}),
        make_glmnet_peer(features, y, family="binomial", l1_ratio=0.01),
    )


@register_job_benchmark("wide multinomial")
def make_wide_multinomial_job(rng):
    """Generate data from `rng` for a multinomial lasso penalty search with more columns than rows.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    glmnet. The peer's function is None if glmnet is not installed.
    """
    features, _ = generate_autoregressive_features(200, 2_000, rng)
    y = generate_class_labels(features[:, :30], 4, rng)
    return (
        "multinomial lasso search, 200 × 2,000, 4 classes",
        make_training_call(make_table(features, y=y), model={"penalty": "lasso"}),
        make_glmnet_peer(features, np.unique(y, return_inverse=True)[1], family="multinomial"),
    )


@register_job_benchmark("wide classifier")
def make_wide_classifier_job(rng):
    """Generate data from `rng` for a default logistic fit with more columns than rows.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer, a
    scikit-learn ridge search.
    """
    features, signal = generate_autoregressive_features(200, 3_000, rng)
    y = 3 * signal + rng.logistic(size=len(signal)) > 0
    return (
        "default logistic, a ridge search, 200 × 3,000",
        make_training_call(make_table(features, y=y)),
        make_logistic_search_peer(features, y, "lbfgs"),
    )


@register_job_benchmark("multinomial unpenalised")
def make_unpenalised_multinomial_job(rng):
    """Generate data from `rng` for a cross-validated unpenalised multinomial regression.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    features, _ = generate_autoregressive_features(30_000, 30, rng)
    y, peer_estimator = (
        generate_class_labels(features, 8, rng),
        make_scaled_pipeline(LogisticRegression(C=np.inf, max_iter=1_000)),
    )
    return (
        "multinomial, 5 folds, 30,000 × 30, 8 classes",
        make_training_call(make_table(features, y=y)),
        make_cross_validation_peer(peer_estimator, features, y),
    )


@register_job_benchmark("multinomial lasso")
def make_multinomial_lasso_job(rng):
    """Generate data from `rng` for a multinomial lasso penalty search.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    glmnet. The peer's function is None if glmnet is not installed.
    """
    features, _ = generate_autoregressive_features(5_000, 40, rng)
    y = generate_class_labels(features, 5, rng)
    return (
        "multinomial lasso search, 5,000 × 40, 5 classes",
        make_training_call(make_table(features, y=y), model={"penalty": "lasso"}),
        make_glmnet_peer(features, np.unique(y, return_inverse=True)[1], family="multinomial"),
    )


@register_job_benchmark("multinomial ridge")
def make_multinomial_ridge_job(rng):
    """Generate data from `rng` for a cross-validated multinomial ridge fit with 20 classes.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    features, _ = generate_autoregressive_features(10_000, 60, rng)
    y, peer_estimator = (
        generate_class_labels(features, 20, rng),
        make_scaled_pipeline(LogisticRegression(C=1 / 8, max_iter=1_000)),
    )
    return (
        "multinomial ridge, 5 folds, 10,000 × 60, 20 classes",
        make_training_call(make_table(features, y=y), model={"penalty": "ridge", "lambda": 1e-3}),
        make_cross_validation_peer(peer_estimator, features, y),
    )


@register_job_benchmark("splines")
def make_spline_job(rng):
    """Generate data from `rng` for a least squares fit on a spline basis.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn's `SplineTransformer`.
    """
    features, signal = generate_autoregressive_features(100_000, 10, rng)
    y = np.sin(signal) + rng.normal(size=len(signal))
    basis = {"kind": "spline", "columns": [f"x{j}" for j in range(10)], "knots": 8}
    peer_estimator = make_pipeline(SplineTransformer(8, knots="quantile", include_bias=False), Ridge(1e-9))
    return (
        "least squares on splines, holdout, 100,000 × 10",
        make_training_call(make_table(features, y=y), basis=[basis]),
        make_cross_validation_peer(peer_estimator, features, y, is_same_model=False),
    )


def _make_pruned_tree_job(rng, tree, generate_target):
    """Return a call that trains Fitwell's pruned tree, and a function that times the unpruned peer `tree`.

    The features are drawn from `rng`, and `generate_target` maps their linear signal to the target.
    """
    features, signal = generate_autoregressive_features(30_000, 15, rng)
    y = generate_target(signal)
    return (
        make_training_call(make_table(features, y=y), model={"kind": "tree"}),
        make_cross_validation_peer(tree, features, y, is_same_model=False),
    )


@register_job_benchmark("pruned regression")
def make_pruned_regression_job(rng):
    """Generate data from `rng` for a pruned regression tree.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn's unpruned tree.
    """
    return (
        "pruned regression tree, 5 folds, 30,000 × 15 (the peer neither searches nor prunes)",
        *_make_pruned_tree_job(
            rng, DecisionTreeRegressor(), lambda signal: signal + rng.normal(size=len(signal))
        ),
    )


@register_job_benchmark("pruned classes")
def make_pruned_classification_job(rng):
    """Generate data from `rng` for a pruned classification tree.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn's unpruned tree.
    """

    def generate_target(signal):
        """Discretise `signal` plus noise into five classes."""
        return np.array([*"abcde"])[np.digitize(signal + rng.normal(size=len(signal)), [-1, 0, 1, 2])]

    return (
        "pruned tree of 5 classes, 5 folds, 30,000 × 15 (the peer neither searches nor prunes)",
        *_make_pruned_tree_job(rng, DecisionTreeClassifier(), generate_target),
    )


@register_job_benchmark("curve size")
def make_learning_curve_job(rng):
    """Generate data from `rng` for a learning curve of logistic regression.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn's `learning_curve`.
    """
    features, signal = generate_autoregressive_features(20_000, 30, rng)
    y = 2 * signal + rng.logistic(size=len(signal)) > 0
    peer_estimator = make_scaled_pipeline(LogisticRegression(C=np.inf, solver="newton-cholesky"))
    return (
        "learning curve, logistic, 20,000 × 30",
        make_curve_call(make_table(features, y=y), vary="training_size"),
        make_sklearn_peer(
            lambda fitwell_run: learning_curve(
                peer_estimator,
                features,
                y,
                cv=fitwell_run.splits,
                train_sizes=fitwell_run.result.values,
                scoring="neg_log_loss",
            )
        ),
    )


def _make_validation_curve_peer(peer_estimator, features, target, parameter_name, convert_values=list):
    """Return a function that times scikit-learn's `validation_curve` of `peer_estimator`.

    It varies `parameter_name` over the values of Fitwell's curve, mapped by `convert_values`.
    """
    return make_sklearn_peer(
        lambda fitwell_run: validation_curve(
            peer_estimator,
            features,
            target,
            param_name=parameter_name,
            param_range=convert_values(fitwell_run.result.values),
            cv=fitwell_run.splits,
        )
    )


@register_job_benchmark("curve lambda")
def make_lambda_curve_job(rng):
    """Generate data from `rng` for a validation curve over the ridge λ.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    features, signal = generate_autoregressive_features(20_000, 100, rng)
    y = signal + rng.normal(size=len(signal))
    return (
        "curve over λ, ridge, 20,000 × 100",
        make_curve_call(make_table(features, y=y), vary="lambda"),
        _make_validation_curve_peer(
            make_scaled_pipeline(Ridge()),
            features,
            y,
            "ridge__alpha",
            lambda lambdas: 0.8 * len(y) * np.array(lambdas),
        ),
    )


@register_job_benchmark("curve depth")
def make_depth_curve_job(rng):
    """Generate data from `rng` for a validation curve over the tree depth.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    features, signal = generate_autoregressive_features(10_000, 15, rng)
    y = signal + rng.normal(size=len(signal))
    return (
        "curve over depth, 10,000 × 15",
        make_curve_call(make_table(features, y=y), vary="max_depth", model={"kind": "tree"}),
        _make_validation_curve_peer(DecisionTreeRegressor(), features, y, "max_depth"),
    )


@register_job_benchmark("curve degree")
def make_degree_curve_job(rng):
    """Generate data from `rng` for a validation curve over the polynomial degree.

    Return a workload label, a function that runs the job in Fitwell, and a function that times the peer,
    scikit-learn.
    """
    features, signal = generate_autoregressive_features(10_000, 3, rng)
    y = np.sin(signal) + rng.normal(size=len(signal))
    return (
        "curve over degree, 10,000 × 3",
        make_curve_call(make_table(features, y=y), vary="degree"),
        _make_validation_curve_peer(
            make_scaled_pipeline(PolynomialFeatures(), LinearRegression()),
            features,
            y,
            "polynomialfeatures__degree",
        ),
    )
