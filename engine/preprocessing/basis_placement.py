"""Fitting of basis knots and centres, and estimation of term means, from a sample of the rows."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from engine.core.arrays import Floats
from engine.data.design_matrix import TrainingRows
from engine.data.sampling import gather_rows, sample_indices
from engine.data.shards import Shards
from engine.features.bases import Basis
from engine.features.encoder import Encoder, VariableValues
from engine.features.variables import NumericVariable
from engine.preprocessing.term_limits import check_magnitude
from engine.spec.training import TrainingSpec

QUANTILE_ROWS = 50_000
CENTRING_ROWS = 2_000


def fit_bases(
    spec: TrainingSpec,
    numbers: Sequence[NumericVariable],
    row_shards: Shards[TrainingRows],
    shard_sizes: Sequence[int],
    make_encoder: Callable[[list[Basis]], Encoder],
) -> tuple[list[Basis], list[float]]:
    """Fit `spec.basis` on a sample of `row_shards`. Return the fitted bases and each dense term's mean.

    Raise `value_too_large` if a term is too large at the columns' maximum magnitudes. `numbers` are the
    numeric variables, and `make_encoder` builds an encoder from a list of bases. `shard_sizes` has each
    shard's row count.
    """
    missing_fractions = [number.missing_share for number in numbers if number.has_missing_indicator]
    numeric_columns = {number.column for number in numbers}
    source_columns = {name for basis in spec.basis for name in basis.columns}
    source_columns |= {
        name for pair in spec.interactions if numeric_columns.issuperset(pair) for name in pair
    }
    if not source_columns:
        return [], [number.fill for number in numbers if number.alone] + missing_fractions

    sampled_numbers = [number for number in numbers if number.column in source_columns]
    sample_size = CENTRING_ROWS if all(basis.is_fitted() for basis in spec.basis) else QUANTILE_ROWS
    table = gather_rows(
        row_shards,
        shard_sizes,
        sample_indices(sum(shard_sizes), sample_size, 0),
        [number.column for number in sampled_numbers],
    ).table
    samples = {name: column.values for name, column in table.columns.items()}
    sorted_samples = {
        number.column: _sort_sample_with_extremes(number, samples[number.column])
        for number in sampled_numbers
    }
    bases = [
        fitted_basis
        for basis in spec.basis
        for fitted_basis in basis.fit_samples([sorted_samples[name] for name in basis.columns])
    ]
    encoder = make_encoder(bases)
    with np.errstate(all="ignore"):
        extreme_values = VariableValues(
            [np.float64(number.magnitude) for number in numbers], missing_fractions, []
        )
        for term, value in zip(
            encoder.dense_terms, encoder.compute_dense_terms(extreme_values, np), strict=True
        ):
            check_magnitude(term.name, abs(value))
        sample_values = VariableValues(
            [_subsample_values(number, samples) for number in numbers], missing_fractions, []
        )
        return bases, [float(np.mean(term)) for term in encoder.compute_dense_terms(sample_values, np)]


def _subsample_values(number: NumericVariable, samples: Mapping[str, Floats]) -> Floats | float:
    """Return at most `CENTRING_ROWS` imputed values of `number`, or its mean if it is not in `samples`."""
    if number.column not in samples:
        return number.fill
    sample = samples[number.column]
    return np.nan_to_num(sample[:: -(-len(sample) // CENTRING_ROWS)], nan=number.fill)


def _sort_sample_with_extremes(number: NumericVariable, sample: Floats) -> Floats:
    """Return the sorted non-NaN `sample`, with its ends replaced by the minimum and maximum of `number`."""
    values = np.sort(sample[~np.isnan(sample)])
    return np.concatenate([[number.minimum], values[1:-1], [number.maximum]])
