"""The in-memory representation of a model for serving."""

from collections.abc import Callable
from functools import cached_property, lru_cache

from engine.estimators.base import MAX_EXPLAINED_WORDS, HasTermViews, HasTreeStructure
from engine.monitoring.histograms import Reference
from engine.monitoring.reference import build_empty_reference
from engine.prediction.predictor import Predictor


class LoadedModel:
    """A parsed predictor with its id, name and version. It is pickled as JSON for the process pool."""

    def __init__(
        self,
        model_id: str,
        name: str | None,
        version: int | None,
        model_json: bytes,
        reference_json: bytes | None = None,
    ) -> None:
        """Parse the model file `model_json` and `reference_json`, its training histograms for drift."""
        self.id = model_id
        self.name = name
        self.version = version
        self.model_json = model_json
        self.reference_json = reference_json
        self.predictor = Predictor.from_json(model_json)
        self.reference = parse_reference(reference_json, self.predictor)
        self.categorical_names = self.predictor.encoder.category_index_by_column.keys()
        self.values_per_row = estimate_values_per_row(self.predictor)

    @cached_property
    def explanation_values_per_row(self) -> int:
        """The maximum number of values in the explanation of one row."""
        return count_explanation_values(self.predictor)

    @cached_property
    def has_slow_explanations(self) -> bool:
        """Whether an explanation lists words, or sums many trees, and so costs much more than its size."""
        is_direct = isinstance(self.predictor.bound_estimator, HasTermViews | HasTreeStructure)
        return bool(self.predictor.encoder.texts) or not is_direct

    def __reduce__(self) -> tuple[Callable[..., LoadedModel], tuple[object, ...]]:
        """Pickle the constructor's arguments instead of the parsed predictor."""
        return parse_model_once, (self.id, self.name, self.version, self.model_json, self.reference_json)


def parse_reference(reference_json: bytes | None, predictor: Predictor) -> Reference:
    """Parse `reference_json`, the training data's histograms against which drift is measured.

    If it is None, return histograms without counts for the inputs of `predictor`.
    """
    if reference_json is None:
        return build_empty_reference(predictor.encoder)
    return Reference.model_validate_json(reference_json)


def validate_model_file(model_json: bytes) -> None:
    """Raise `EngineError` if `model_json` is not a valid model file. It can run in a process pool."""
    Predictor.from_json(model_json)


def estimate_values_per_row(predictor: Predictor) -> int:
    """Estimate how many values `predictor` computes per row, for request limits and chunk sizes."""
    return (
        1
        + len(predictor.inputs)
        + len(predictor.encoder.dense_terms)
        + round(sum(text.terms_per_row for text in predictor.encoder.texts))
        + len(predictor.target_encoding.classes)
    )


def count_explanation_values(predictor: Predictor) -> int:
    """Return the maximum number of values in `predictor`'s explanation of one row.

    The count includes the baseline, the score, the contributions of inputs and words, and a tree's path.
    """
    target_encoding, estimator = predictor.target_encoding, predictor.bound_estimator
    path_length = estimator.get_depth() if isinstance(estimator, HasTreeStructure) else 0
    score_count = len(target_encoding.classes) if target_encoding.is_per_class else 1
    word_count = MAX_EXPLAINED_WORDS * len(predictor.encoder.texts)
    return (len(predictor.inputs) + word_count + 2) * score_count + path_length


@lru_cache(maxsize=4)
def parse_model_once(
    model_id: str, name: str | None, version: int | None, model_json: bytes, reference_json: bytes | None
) -> LoadedModel:
    """Return the `LoadedModel` of these constructor arguments, cached so that a process parses it once."""
    return LoadedModel(model_id, name, version, model_json, reference_json)
