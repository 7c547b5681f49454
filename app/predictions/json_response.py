"""Serialization of a predict request's result as JSON. Large results are written from arrays."""

from collections.abc import Iterator, Mapping

import numpy as np
import orjson

from app.models.loaded_model import LoadedModel
from app.predictions.row_issues import count_by_code, serialize_issues
from app.predictions.schemas import MAX_LISTED_ERRORS, MAX_LISTED_WARNINGS, PredictOptions
from app.predictions.scoring import ScoringResult
from engine.prediction.contributions import Contributions
from engine.prediction.predictor import Predictions

# The text of one chunk of explanations stays in the CPU cache.
_NUMBERS_PER_CHUNK = 4_096


def write_json_response(
    model: LoadedModel, result: ScoringResult, options: PredictOptions, warning_totals: Mapping[str, int]
) -> bytes:
    """Serialize `model`'s `result` as the `PredictResponse` for `options`, with `warning_totals` by code."""
    predictions, classes, warnings = (
        result.predictions,
        model.predictor.target_encoding.classes,
        result.warnings,
    )
    probabilities = predictions.probabilities
    document = {
        "model_id": model.id,
        "version": model.version,
        "predictions": result.serialize_predictions(classes),
        "classes": classes,
        "probabilities": [] if probabilities is None else result.serialize_numbers(probabilities),
        "warnings": serialize_issues(warnings, MAX_LISTED_WARNINGS) if warnings else [],
        "warning_totals": warning_totals,
    }
    if options.on_error == "null":
        document["errors"] = serialize_issues(result.errors, MAX_LISTED_ERRORS, with_detail=True)
        document["error_totals"] = count_by_code(result.errors)
    if predictions.intervals is not None:
        document["intervals"] = result.serialize_numbers(predictions.intervals)
    body = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if predictions.contributions is None:
        return body
    chunks = _iter_explanation_chunks(result, predictions.contributions)
    return b"".join([body[:-1], b',"explanations":[', *chunks, b"]}"])


def _iter_explanation_chunks(result: ScoringResult, decomposition: Contributions) -> Iterator[bytes]:
    """Yield in chunks the comma-separated `Explanation` of each row of `result`, or null for a failed row.

    orjson formats the numbers of `decomposition` from an array. Each comma between them is then replaced with
    the text that follows that number, so no Python object is created per number.
    """
    row_start, *separators, score_end = _split_row_template(decomposition)
    # JSON from orjson has no line feed, so that can delimit the rows to be replaced.
    row_delimiter = b"," if result.failed is None else b"\n"
    next_row_start = row_delimiter + row_start
    row_ends = _list_row_ends(result.predictions, decomposition, score_end, b"}" + next_row_start)
    number_count = len(separators) + 1
    chunk_row_count = max(_NUMBERS_PER_CHUNK // number_count, 1)
    for start_index in range(0, result.row_count, chunk_row_count):
        row_slice = slice(start_index, start_index + chunk_row_count)
        numbers = np.concatenate([decomposition.values[row_slice], decomposition.scores[row_slice, None]], 1)
        number_text = orjson.dumps(numbers.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        suffixes = [*separators, b""] * len(numbers)
        suffixes[number_count - 1 :: number_count] = row_ends[row_slice]
        suffixes[-1] = suffixes[-1].removesuffix(next_row_start)
        chunk = (b"%b" + number_text.replace(b",", b"%b") + b"%b") % (row_start, *suffixes)
        if result.failed is not None:
            rows = zip(chunk.split(row_delimiter), result.failed[row_slice].tolist(), strict=True)
            chunk = b",".join(b"null" if is_failed else row for row, is_failed in rows)
        if start_index:
            yield b","
        yield chunk


def _split_row_template(decomposition: Contributions) -> list[bytes]:
    """Return the JSON before, between and after the contributions and scores of a row of `decomposition`."""
    baseline, marker = decomposition.baseline.tolist(), orjson.Fragment(b"\n")
    placeholder = [marker] * len(baseline) if decomposition.baseline.ndim else marker
    contributions = dict.fromkeys(decomposition.inputs, placeholder)
    template = orjson.dumps({"baseline": baseline, "contributions": contributions, "score": placeholder})
    return template.removesuffix(b"}").split(b"\n")


def _list_row_ends(
    predictions: Predictions, decomposition: Contributions, prefix: bytes, suffix: bytes
) -> list[bytes]:
    """Return each row's optional field as JSON, between `prefix` and `suffix`.

    The field is a tree's `path` from `predictions`, or a linear model's `words` from `decomposition`.
    """

    def format_field(key: bytes, value: object) -> bytes:
        """Return the field `key` with `value` as JSON, between `prefix` and `suffix`."""
        return b'%b,"%b":%b%b' % (prefix, key, orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY), suffix)

    if paths := predictions.paths:
        path_by_id = {id(path): path for path in paths}  # the rows that reach one leaf share a list
        text_by_id = {path_id: format_field(b"path", path) for path_id, path in path_by_id.items()}
        return [text_by_id[id(path)] for path in paths]
    if words := decomposition.words:
        words_by_row = zip(*words.values(), strict=True)
        return [format_field(b"words", dict(zip(words, row, strict=True))) for row in words_by_row]
    return [prefix + suffix] * len(decomposition.scores)
