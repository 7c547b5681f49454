"""Resolution of the spec defaults that depend on the target column, and validation against that column."""

from engine.core.errors import EngineError
from engine.data.table import ColumnInfo
from engine.metrics.registry import METRICS
from engine.spec.base import LearningTask, fill_defaults, raise_invalid_spec
from engine.spec.family import FamilySpec
from engine.spec.linear import LinearSpec
from engine.spec.splits import Holdout, KFold, NoValidation, Predefined, TimeOrdered, Validation
from engine.spec.threshold import DEFAULT_THRESHOLD
from engine.spec.training import TrainingSpec

MAX_CLASSES = 100
MIN_ROWS_FOR_VALIDATION = 10
MIN_ROWS_FOR_HOLDOUT = 50_000
# The target's magnitude must be within [1 / limit, limit]: errors are squared, and inverse links are
# bounded (see `engine.glm.links`).
_MAX_TARGET_MAGNITUDE, _MAX_GLM_TARGET_MAGNITUDE = 1e120, 1e40


def resolve_spec(spec: TrainingSpec, target: ColumnInfo, row_count: int) -> TrainingSpec:
    """Return `spec` with its defaults filled in from `row_count` and `target`'s distinct count and bounds.

    Options that depend on the encoded features stay unresolved until training. Raise `EngineError` if
    `spec` is incompatible with the target.
    """
    if target.distinct_count == 1 and not (spec.offset or spec.exposure):
        raise EngineError(
            "constant_target", f"The target {spec.target!r} has only one value. Training needs at least two."
        )
    spec = _resolve_proportions(spec, target)
    is_classification = is_classification_task(spec, target)
    validation = resolve_validation(spec, row_count)
    task = LearningTask(
        target_name=spec.target,
        target=target,
        is_classification=is_classification,
        is_validated=not isinstance(validation, NoValidation),
        has_offset=bool(spec.offset),
        has_exposure=bool(spec.exposure),
        has_target_transform=bool(spec.target_transform),
    )
    is_automatic = (
        isinstance(spec.model, LinearSpec) and spec.model.penalty == spec.model.solver.kind == "auto"
    )
    spec = fill_defaults(spec, shrink_separated=is_automatic)
    model = spec.model.resolve_defaults(task)
    family = model.get_family()
    is_least_squares = family is None or family.is_least_squares
    if is_classification and target.distinct_count == 2 and not (family and family.has_score_per_class):
        model = fill_defaults(model, threshold=DEFAULT_THRESHOLD)
    elif model.threshold not in (None, DEFAULT_THRESHOLD) or model.positive_class is not None:
        task_name = "`multinomial`" if is_classification else "a regression"
        raise_invalid_spec(
            f"`threshold` and `positive_class` are for a target with two classes, and not for {task_name}."
        )
    else:  # an explicit `threshold: 0.5` is the default, so it is accepted and dropped
        model = model.model_copy(update={"threshold": None})
    if model.has_search:
        model = fill_defaults(model, select="best")
    elif not model.is_search_possible:
        model = model.model_copy(update={"select": None})
    is_quantile = bool(family and family.quantile)
    _check_target_domain(spec, target, is_least_squares or is_quantile)
    if not is_classification:
        _check_target_magnitude(
            spec.target, target, _MAX_TARGET_MAGNITUDE if is_least_squares else _MAX_GLM_TARGET_MAGNITUDE
        )
    regression_metric = "mse" if is_least_squares else "pinball" if is_quantile else "deviance"
    metric = spec.metric or ("log_loss" if is_classification else regression_metric)
    return spec.model_copy(update={"model": model, "validation": validation, "metric": metric})


def _resolve_proportions(spec: TrainingSpec, target: ColumnInfo) -> TrainingSpec:
    """Return `spec` with `model.proportions` set if a binomial `target` is a fraction, not two classes.

    A fraction is a number from 0 to 1. Bounds of `target` that are not yet computed are assumed to be valid.
    """
    model = spec.model
    if not (isinstance(model, FamilySpec) and model.family == "binomial" and model.proportions is None):
        return spec
    is_fraction = target.type == "number" and (target.minimum or 0) >= 0 and (target.maximum or 0) <= 1
    proportion_spec = spec.model_copy(update={"model": model.model_copy(update={"proportions": True})})
    has_classes = target.distinct_count == 2 or _find_task_constraint(proportion_spec, is_classification=True)
    return proportion_spec if is_fraction and not has_classes else spec


def check_target_type(spec: TrainingSpec, target: ColumnInfo) -> None:
    """Raise `EngineError` if `target` is a datetime, or if its type and `spec` imply conflicting tasks.

    The metric `pinball` without the family `quantile` is also rejected.
    """
    if target.type == "datetime":
        raise EngineError(
            "wrong_target_type",
            f"The target {spec.target!r} is a date. Derive a number from it and predict that.",
        )
    spec = _resolve_proportions(spec, target)
    if spec.metric == "pinball" and getattr(spec.model, "family", None) != "quantile":
        raise_invalid_spec("The metric `pinball` needs `model.family: quantile`. For a median, use `mae`.")
    regression_option, classification_option = (
        _find_task_constraint(spec, is_classification=False),
        _find_task_constraint(spec, is_classification=True),
    )
    if regression_option and classification_option:
        raise_invalid_spec(
            f"{regression_option} is for predicting numbers, "
            f"but {classification_option} is for predicting classes."
        )
    if regression_option and target.type == "category":
        raise EngineError(
            "wrong_target_type",
            f"The target {spec.target!r} is text, but {regression_option} needs numbers. "
            "Remove that option to predict classes, or choose a numeric target.",
        )


def _check_min_row_count(validation: Validation, row_count: int) -> None:
    """Raise `EngineError` if `row_count` is too small for the number of folds in `validation`."""
    if isinstance(validation, KFold | TimeOrdered):
        min_row_count = validation.folds + isinstance(validation, TimeOrdered)
        if min_row_count > row_count:
            raise EngineError(
                "too_few_rows",
                f"{validation.folds} folds need at least {min_row_count} rows, but there are {row_count}. "
                "Lower `validation.folds`.",
            )


def _find_task_constraint(spec: TrainingSpec, *, is_classification: bool) -> str | None:
    """Describe the first option in `spec` that requires classification (or regression), or return None."""
    constraints = spec.model.list_task_constraints()
    if spec.metric and (is_class_metric := METRICS[spec.metric].is_classification) is not None:
        constraints.append((f"the metric `{spec.metric}`", is_class_metric))
    constraints += [(f"`{field}`", False) for field in ("target_transform", "clip") if getattr(spec, field)]
    if spec.target in spec.categorical:
        constraints.append(("listing the target in `categorical`", True))
    return next(
        (
            description
            for description, needs_classification in constraints
            if needs_classification == is_classification
        ),
        None,
    )


def is_classification_task(spec: TrainingSpec, target: ColumnInfo) -> bool:
    """Return whether the task is classification, from the options in `spec` or else from `target`'s type.

    Raise `EngineError` if the target would have more than `MAX_CLASSES` classes.
    """
    spec = _resolve_proportions(spec, target)
    check_target_type(spec, target)
    if _find_task_constraint(spec, is_classification=False):
        return False
    classification_option = _find_task_constraint(spec, is_classification=True)
    is_classification = bool(classification_option) or target.type != "number" or target.distinct_count == 2
    if is_classification and (target.distinct_count or 0) > MAX_CLASSES:
        hint = (
            f"It is numeric, but {classification_option} is for predicting classes: remove that option."
            if target.type == "number"
            else "If it should be numeric, see the dataset's notes for its non-numeric values."
        )
        raise EngineError(
            "too_many_classes",
            f"The target {spec.target!r} has more than {MAX_CLASSES} different values, the maximum number "
            f"of classes. {hint}",
        )
    return is_classification


def resolve_validation(spec: TrainingSpec, row_count: int) -> Validation:
    """Return `spec.validation`, or its default for `row_count` rows.

    Raise `EngineError` if it lacks the held-out rows that the model's options need, or has too many folds.
    """
    model = spec.model
    needs_holdout = spec.excludes_holdout
    is_search_required = model.is_search_required or bool(model.threshold_rule)
    validation = spec.validation or _choose_default_validation(
        row_count, model.has_search, is_search_required, needs_holdout
    )
    is_single_holdout = (
        isinstance(validation, Holdout)
        or (isinstance(validation, Predefined) and validation.holdout is not None)
        or (isinstance(validation, TimeOrdered) and validation.folds == 1)
    )
    if needs_holdout and not is_single_holdout:
        option_description = "`early_stopping`" if spec.refit else "`refit: false`"
        raise_invalid_spec(
            f"{option_description} needs one holdout, not `validation.kind: {validation.kind}` as given."
        )
    if isinstance(validation, NoValidation) and model.threshold_rule:
        raise_invalid_spec(
            "A `threshold` rule needs held-out rows, but `validation.kind` is `none`. "
            "Set `threshold` to a number, or choose another `validation.kind`."
        )
    if isinstance(validation, NoValidation) and (is_search_required or model.select == "one_se"):
        raise_invalid_spec(
            "A search needs held-out rows, but `validation.kind` is `none`. "
            "Set one number for `lambda` or `prune`, or choose another `validation.kind`."
        )
    _check_min_row_count(validation, row_count)
    return validation


def _choose_default_validation(
    row_count: int, has_search: bool, is_search_required: bool, needs_holdout: bool
) -> Validation:
    """Return the validation for a spec that sets none.

    It is a holdout if `needs_holdout`, or from `MIN_ROWS_FOR_HOLDOUT` rows unless `has_search`. It is none
    under `MIN_ROWS_FOR_VALIDATION` rows unless `is_search_required`. Otherwise it is k-fold.
    """
    if needs_holdout or (row_count >= MIN_ROWS_FOR_HOLDOUT and not has_search):
        return Holdout()
    return KFold() if row_count >= MIN_ROWS_FOR_VALIDATION or is_search_required else NoValidation()


def _check_target_magnitude(target_name: str, target: ColumnInfo, max_magnitude: float) -> None:
    """Raise `EngineError` if `target`'s largest absolute value is above `max_magnitude` or below its inverse.

    A target of all zeros is accepted.
    """
    magnitude = max(abs(target.minimum or 0), abs(target.maximum or 0))
    if magnitude and not 1 / max_magnitude < magnitude < max_magnitude:
        raise EngineError(
            "target_out_of_range",
            f"The largest absolute value of the target {target_name!r} is {magnitude:.15g}, but must be "
            f"between {1 / max_magnitude:.0e} and {max_magnitude:.0e}. "
            "Rescale it, or take its log, with `derive`.",
        )


def _check_target_domain(spec: TrainingSpec, target: ColumnInfo, is_transform_supported: bool) -> None:
    """Raise `EngineError` if `target_transform` or `metric` is invalid for the family or `target.minimum`.

    `is_transform_supported` is whether the model's family supports `target_transform`.
    """
    if spec.target_transform and not is_transform_supported:
        raise_invalid_spec(
            "`target_transform` is for least squares, quantiles and trees. Other families have a `link`."
        )
    if target.minimum is None:
        return
    lower_bound = {"log": 0, "log1p": -1}.get(spec.target_transform or "")
    if lower_bound is not None and target.minimum <= lower_bound:
        raise EngineError(
            "invalid_target",
            f"`target_transform: {spec.target_transform}` needs values above {lower_bound}, but the minimum "
            f"of {spec.target!r} is {target.minimum:.15g}. Use another transform, or `filter` those "
            "rows out.",
        )
    if spec.metric in ("rmsle", "gini") and target.minimum < 0 and not is_classification_task(spec, target):
        raise EngineError(
            "invalid_target",
            f"The metric `{spec.metric}` needs values of 0 or more, but the minimum of {spec.target!r} is "
            f"{target.minimum:g}. Choose another metric.",
        )
