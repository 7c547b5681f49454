"""Generates the one- or two-sentence summary of each section of a model's report."""

import numpy as np

from app.core.formatting import (
    format_cells,
    format_count,
    format_metric_name,
    format_names,
    format_number,
    format_numbers,
    format_percent,
    format_percents,
)
from app.web.charts.sources.model import ModelChartSource
from app.web.charts.term_axes import rank_terms
from engine.metrics.registry import MetricValues
from engine.spec.base import HasTrainingHistory
from engine.spec.results import TrainingRecord


def get_score(metric_values: MetricValues, metric_name: str) -> float | None:
    """Return metric `metric_name` from `metric_values`, or None if it is absent or not a scalar."""
    value = metric_values.get(metric_name)
    return value if isinstance(value, float) else None


def summarize_training_data(model: ModelChartSource) -> str:
    """Return sentences on `model`'s training row and input counts, and on the distribution of its target.

    They state the majority class or, for regression, the median and the 5-95% range.
    """
    record, target_encoding = model.record, model.target_encoding
    input_count_text = format_count(len(model.predictor.inputs), "input")
    row_count_text = format_count(record.rows, "row")
    first_sentence = (
        f"The model learned {target_encoding.target} from {row_count_text} and {input_count_text}."
    )
    if target_encoding.classes:
        class_counts = model.get_confusion_matrix(held_out=False).sum(axis=1)
        majority_class_text = (
            f"{target_encoding.classes[class_counts.argmax()]}, "
            f"at {format_percent(class_counts.max() / class_counts.sum())}"
        )
        return f"{first_sentence} Of {len(class_counts):,} classes, the commonest is {majority_class_text}."
    p5_text, median_text, p95_text = format_numbers(
        np.quantile(record.scored.actual, [0.05, 0.5, 0.95]).tolist()
    )
    qualifier = "about " * (len(record.scored.actual) < record.rows)
    range_text = f"nine rows in ten lie from {p5_text} to {p95_text}"
    median_clause = f"The median {target_encoding.target} is {qualifier}{median_text}"
    return f"{first_sentence} {median_clause}, and {range_text}."


def summarize_prediction_errors(model: ModelChartSource) -> str:
    """Return sentences on `model`'s accuracy, quantile coverage, or MAE and R², and its baseline's score."""
    metrics = model.record.metrics
    scores, split_text = (
        (metrics.validation, "On rows it had not seen")
        if metrics.validation
        else (metrics.train, "On its own training rows")
    )
    if model.target_encoding.classes:
        class_counts = model.get_confusion_matrix(held_out=True).sum(axis=1)
        accuracy_text, majority_text = format_percents(
            [get_score(scores, "accuracy") or 0, class_counts.max() / class_counts.sum()]
        )
        sentence = (
            f"{split_text}, it picks the right class {accuracy_text} of the time; "
            f"always picking the commonest would get {majority_text}."
        )
    elif quantile := model.target_encoding.quantile:
        scored_sample = model.record.scored
        coverage = np.average(
            np.less_equal(scored_sample.actual, scored_sample.predicted),
            weights=scored_sample.weights or None,
        )
        sentence = (
            f"{split_text}, {model.target_encoding.target} is at or below the prediction "
            f"{format_percent(float(coverage))} of the time; the model aims for {format_percent(quantile)}."
        )
    else:
        sentence = f"{split_text}, it is off by {format_number(get_score(scores, 'mae'))} on average"
        r2 = get_score(scores, "r2")
        r2_text = format_percent(r2) if r2 and r2 > 0 else "none"
        variance_text = f" and explains {r2_text} of the variance of {model.target_encoding.target}"
        if model.target_encoding.metric_baseline == "offset" and model.scored_rates.is_adjusted:
            variance_text += f" that {model.record.spec.exposure or model.record.spec.offset} doesn't"
        sentence += "." if r2 is None else f"{variance_text}."
    if (baseline_score := get_score(metrics.baseline, model.metric)) is not None:
        score_text, baseline_text = format_numbers([get_score(scores, model.metric), baseline_score])
        sentence += (
            f" Its {format_metric_name(model.metric)} is {score_text}, "
            f"against {baseline_text} for a constant prediction."
        )
    return sentence


def summarize_decision_threshold(model: ModelChartSource) -> str:
    """Return sentences on the decision threshold of `model`, its objective and the Gini coefficient."""
    target_encoding, metrics, sentences = model.target_encoding, model.record.metrics, []
    if target_encoding.positive is not None:
        label, threshold = target_encoding.classes[target_encoding.positive], target_encoding.threshold
        sentences.append(f"It predicts {label} from a probability of {format_percent(threshold)}.")
    if search := model.record.threshold_search:
        value_text, default_text = format_numbers([search.value, search.default_value])
        objective_name = (
            "cost per row" if search.objective == "cost" else format_metric_name(search.objective)
        )
        sentences.append(
            f"That gives the best {objective_name} on held-out rows: {value_text}, "
            f"against {default_text} at 50%."
        )
    if (gini := get_score(metrics.validation or metrics.train, "gini")) is not None:
        sentences.append(f"Its Gini coefficient is {format_number(gini, 3)}, where a random order has 0.")
    return " ".join(sentences) or "The charts order the rows by their predictions."


def summarize_importance(model: ModelChartSource) -> str:
    """Return a sentence that names the three most important features of `model`, with their importances."""
    importances = model.record.importances
    if not importances:
        return "Nothing: the model predicts the same value for every row."
    top_feature, *next_features = list(importances)[:3]
    if not next_features:
        return f"{top_feature} is the only feature that the model uses."
    next_features_text = format_names(
        [f"{name} ({format_percent(importances[name])})" for name in next_features]
    )
    top_feature_text = (
        f"{top_feature} matters most, with {format_percent(importances[top_feature])} of what the model does"
    )
    return f"{top_feature_text}, followed by {next_features_text}."


def summarize_additive_fraction(model: ModelChartSource) -> str | None:
    """Return a sentence on the fraction of `model`'s score variance that its additive component explains.

    Return None if the training record has no such statistic: only a boosted model has it.
    """
    if (fraction := model.record.statistics.additive_fraction) is None:
        return None
    return (
        f"A readable additive model accounts for {format_percent(fraction)} of the variance of the score, "
        "and the trees add the rest."
    )


def summarize_effects(model: ModelChartSource) -> str:
    """Return a sentence on the range of `model`'s prediction as the input of `model.top_effects[0]` varies.

    That is the most important input with a non-constant curve, if any. With several classes, the sentence
    describes the class whose probability has the largest range.
    """
    effect = model.top_effects[0]
    target_encoding, curves = model.target_encoding, np.array(list(effect.curves.values()), dtype=np.float64)
    curve_index = int(np.ptp(curves, axis=1).argmax())
    label = list(effect.curves)[curve_index]
    output_text = (
        f"the probability that {target_encoding.target} is {label}"
        if target_encoding.classes
        else f"the predicted {target_encoding.target}"
    )
    curve, format_values = curves[curve_index], format_percents if target_encoding.classes else format_numbers
    extreme_indices = [int(np.argmin(curve)), int(np.argmax(curve))]
    value_texts = format_values(curve[extreme_indices].tolist())
    input_texts = format_cells([effect.x[index] for index in extreme_indices], effect.type)
    min_text, max_text = (f"{value} at {x}" for value, x in zip(value_texts, input_texts, strict=True))
    fixed_inputs_text = " and the other inputs stay typical" * (len(model.predictor.inputs) > 1)
    if effect.is_flat:
        return f"When {effect.input} varies{fixed_inputs_text}, {output_text} stays at {value_texts[0]}."
    return f"When {effect.input} varies{fixed_inputs_text}, {output_text} runs from {min_text} to {max_text}."


def summarize_constraints(model: ModelChartSource) -> str:
    """Return a sentence, with a leading space, on `model`'s `monotone` constraints, or "" if it has none."""
    constraints = [f"{direction} in {name}" for name, direction in model.record.spec.model.monotone.items()]
    return f" The model is constrained to be {format_names(constraints)}." if constraints else ""


def summarize_pair_terms(model: ModelChartSource) -> str:
    """Return sentences that count the two-feature terms of `model` and name the largest.

    `model` must have at least one such term.
    """
    pairs = rank_terms(model, 2, None)
    first_variable, second_variable = (axis.variable for axis in pairs[0].axes)
    return (
        f"The model has {format_count(len(pairs), 'pair')} of inputs whose joint effect is not the sum of "
        f"their shapes. The largest is {first_variable} with {second_variable}."
    )


def has_convergence_failure(record: TrainingRecord) -> bool:
    """Return whether the solver failed to reach the optimum. Requested early stopping is not a failure."""
    return not record.converged and any(
        diagnostic.code in ("not_converged", "separation") for diagnostic in record.diagnostics
    )


def summarize_convergence(model: ModelChartSource) -> str:
    """Return sentences on whether the solver of `model` converged, and on its first and last cost."""
    record = model.record
    history, spec = record.history, record.spec.model
    if not isinstance(spec, HasTrainingHistory):
        return spec.labels.no_history_note
    if has_convergence_failure(record):
        epoch_text = f"after {format_count(history.epoch[-1], 'epoch')} " if history.epoch else ""
        return (
            f"No: the solver stopped {epoch_text}short of the optimum, "
            "so the coefficients can't be relied on."
        )
    if spec.convergence_note or not history.epoch:
        return f"Yes. {spec.convergence_note or 'The solver reached the optimum'}."
    epoch_count_text = format_count(history.epoch[-1], spec.step_name)
    first_cost, last_cost = format_numbers([history.cost[0], history.cost[-1]])
    cost_text = f"The cost went from {first_cost} to {last_cost} in {epoch_count_text}."
    if history.best_epoch is not None and (spec.has_early_stopping or spec.is_nonparametric):
        return f"It ran under early stopping, and kept {spec.step_name} {history.best_epoch:,}. {cost_text}"
    # A nonparametric model has no convergence criterion: its cost decreases as its size increases.
    return cost_text if spec.is_nonparametric else f"Yes. {cost_text}"


def summarize_overfitting(model: ModelChartSource) -> str:
    """Return sentences on whether `model` overfits, with its training, held-out and per-fold scores."""
    record = model.record
    training_score, held_out_score = (
        get_score(scores, model.metric) for scores in (record.metrics.train, record.metrics.validation)
    )
    if held_out_score is None:
        return "That can't be told, since there is no score on held-out rows. Train it again with validation."
    training_text, held_out_text = format_numbers([training_score, held_out_score])
    # The conclusion comes from the diagnostic, so that the report and the API always agree.
    conclusion_text = "Yes" if has_overfit_diagnostic(record) else "No sign of it"
    sentence = (
        f"{conclusion_text}: its {format_metric_name(model.metric)} is {training_text} "
        f"on the training rows and {held_out_text} on held-out rows."
    )
    fold_scores = [fold_score for fold_score in record.fold_scores if fold_score is not None]
    if len(fold_scores) > 1:
        min_score_text, max_score_text = format_numbers([min(fold_scores), max(fold_scores)])
        sentence += f" The {len(fold_scores)} folds range from {min_score_text} to {max_score_text}."
    return sentence


def has_overfit_diagnostic(record: TrainingRecord) -> bool:
    """Return whether `record` has a diagnostic with the code `overfit`."""
    return any(diagnostic.code == "overfit" for diagnostic in record.diagnostics)


def summarize_penalty_search(model: ModelChartSource) -> str | None:
    """Return sentences on the top-scoring and one-standard-error penalties of `model`'s penalty search.

    Return None if there was no search.
    """
    search = model.record.search
    if search is None:
        return None
    penalty_name, size_unit = model.labels.penalty_name, model.labels.size_unit
    metric = format_metric_name(search.metric)
    selected_candidates = search.best, search.one_se
    lambda_texts = format_numbers([candidate.lambda_ for candidate in selected_candidates], 3)
    score_texts = format_numbers([candidate.mean for candidate in selected_candidates])
    best_text, one_se_text = (
        f"{lambda_text} ({metric} {score_text}, {format_count(candidate.nonzero, *size_unit)})"
        for candidate, lambda_text, score_text in zip(
            selected_candidates, lambda_texts, score_texts, strict=True
        )
    )
    sentence = (
        f"Of {format_count(len(search.candidates), 'candidate')}, the best {penalty_name} is {best_text}."
    )
    if search.one_se == search.best:
        return f"{sentence} No stronger one comes within one standard error of it."
    selected_ordinal = "second" if model.record.spec.model.select == "one_se" else "first"
    return (
        f"{sentence} The strongest within one standard error of it is {one_se_text}. "
        f"The model uses the {selected_ordinal}."
    )


def summarize_diagnostics(model: ModelChartSource) -> str:
    """Return a sentence with the number of `model`'s diagnostics of each severity."""
    severities = [diagnostic.severity for diagnostic in model.record.diagnostics]
    noun_by_severity = {"severe": "severe problem", "warning": "warning", "info": "note"}
    count_texts = [
        format_count(severities.count(severity), noun)
        for severity, noun in noun_by_severity.items()
        if severity in severities
    ]
    if not count_texts:
        return "No. The checks for leakage, collinearity, overfitting and the like found nothing."
    hint = " Resolve the severe problems before you serve this model." * ("severe" in severities)
    return f"The checks gave {format_names(count_texts)}.{hint}"
