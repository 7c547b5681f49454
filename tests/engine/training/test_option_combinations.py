"""A quick run of `tests.support.option_fuzzing`, which trains random combinations of model options."""

import pytest

from tests.support.option_fuzzing import check_random_job


@pytest.mark.slow
def test_random_option_combinations_predict_explain_and_export_consistently():
    trained_models = [model for seed in range(260, 270) for model in check_random_job(seed) or ()]
    assert len(trained_models) >= 5, "too few of the seeds trained a model"
