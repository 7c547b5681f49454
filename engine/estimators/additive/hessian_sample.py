"""The rows from which the joint Hessian is computed: all of them, or an importance sample of a tall table.

The gradient always sums over all rows, so a sample affects only the convergence rate, the smoothing and the
standard errors. A row's probability is proportional to its approximate leverage, so the rows of a rare level,
a sparse tail, a large weight or a rare class are retained.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.sampling import compute_sampling_keys
from engine.estimators.additive import kernels
from engine.estimators.additive.passes import CellLayout, FunctionSet, LocatedRows, ScoreTables

_MIN_SAMPLE_ROWS, _SAMPLE_FRACTION = 32_768, 1 / 32
_MAX_SAMPLE_POSITIONS = 1 << 24  # above this, only `_MIN_WIDE_SAMPLE_ROWS` rows are sampled
_MIN_WIDE_SAMPLE_ROWS = 16_384


@dataclass(frozen=True)
class HessianRows:
    """Rows whose weighted curvatures sum to those of the training set, in expectation."""

    positions: kernels.Positions  # (axes, rows)
    curvatures: Floats  # (outputs, rows), divided by the sampling probabilities

    @classmethod
    def from_shards(cls, shards: Sequence[HessianRows]) -> HessianRows:
        """Concatenate the rows of `shards`."""
        if len(shards) == 1:
            return shards[0]
        return cls(
            np.hstack([shard.positions for shard in shards]),
            np.hstack([shard.curvatures for shard in shards]),
        )

    def compute_node_grams(self, layout: CellLayout) -> Floats:
        """Return each output's Hessian with respect to the node values of the one-variable terms in `layout`.

        A node is a knot or a level group. The shape is (outputs, nodes + 1, nodes + 1), and only the upper
        block triangle is filled.
        """
        node_count = layout.slices[-1].stop + 1
        grams = np.zeros((len(self.curvatures), node_count, node_count))
        for row_curvatures, gram in zip(self.curvatures, grams, strict=True):
            kernels.add_node_gram(self.positions, layout.entries, row_curvatures, gram)
        return grams

    def compute_direction_grams(self, functions: FunctionSet, factors: Integers) -> Floats:
        """Return each output's weighted Gram matrix of the basis functions: shape (outputs, bases, bases).

        Basis function j is the product of the two `functions` whose indices are `factors[j]`. The weights are
        `curvatures`, so this is the Hessian of the loss with respect to the functions' coefficients.
        """
        scale = self.curvatures.max(initial=0) or 1.0  # prevents float32 overflow in the products
        # The lower bound prevents subnormal products, which are slow.
        sqrt_curvatures = np.sqrt(self.curvatures / scale).clip(1e-9).astype(np.float32)

        def compute_chunk_grams(row_slice: slice, function_values: kernels.Singles) -> kernels.Singles:
            """Return each output's curvature-weighted Gram matrix of the basis, over `row_slice`.

            `function_values`, shape (functions, rows), are multiplied in pairs to form the basis functions.
            """
            products = np.empty((len(factors), function_values.shape[1]), np.float32)
            grams = np.empty((len(sqrt_curvatures), len(factors), len(factors)), np.float32)
            for output_sqrt_curvatures, gram in zip(sqrt_curvatures, grams, strict=True):
                kernels.multiply_functions(
                    function_values, factors, output_sqrt_curvatures[row_slice], products
                )
                np.matmul(products, products.T, out=gram)
            return grams

        grams = functions.sum_over_chunks(self.positions, compute_chunk_grams)
        grams *= scale
        return grams


def choose_sample_size(row_count: int, axis_count: int) -> int:
    """Return the expected number of the `row_count` training rows to sample for estimating the Hessian.

    A larger `axis_count` lowers the cap, because each sampled row stores one position per axis.
    """
    sample_size = max(_MIN_SAMPLE_ROWS, int(_SAMPLE_FRACTION * row_count))
    return min(
        sample_size, max(_MAX_SAMPLE_POSITIONS // max(axis_count, 1), _MIN_WIDE_SAMPLE_ROWS), row_count
    )


def build_sampling_rates(
    tables: ScoreTables, layout: CellLayout, masses: Sequence[Floats], mean_rate: float
) -> ScoreTables:
    """Return lookup tables whose sum for a row is its sampling probability per unit of curvature.

    Each knot or level of a one-variable term in `layout` has an entry inversely proportional to its fraction
    of the training weight in `masses`, scaled so that the rows' weighted mean rate is `mean_rate`. Only the
    family is taken from `tables`.
    """
    rates = np.zeros((1, layout.size))
    for cell_slice, node_masses in zip(layout.slices, masses, strict=True):
        np.divide(1, node_masses, out=rates[0, cell_slice], where=node_masses > 0)
    rates *= mean_rate / max(int(np.count_nonzero(rates)), 1)
    return replace(tables, layout=layout, intercepts=np.zeros(1), values=rates)


def sample_hessian_rows(
    tables: ScoreTables, levels_layout: CellLayout, sampling_rates: ScoreTables | None, rows: LocatedRows
) -> tuple[HessianRows, Floats]:
    """Return an importance sample of `rows` with their curvatures under the model `tables`.

    A row's probability is its curvature times its rate in `sampling_rates`; None selects all rows. Also
    return the exact Hessian diagonal of the high-cardinality terms in `levels_layout`: shape (outputs,
    cells).
    """
    curvatures = tables.compute_curvatures(rows, tables.compute_scores(rows.positions, rows.offset))
    diagonal = levels_layout.sum_cells(rows.positions, curvatures)
    if sampling_rates is None:
        return HessianRows(rows.positions, curvatures), diagonal
    probabilities = sampling_rates.compute_scores(rows.positions, None).ravel() * curvatures.mean(axis=0)
    keys = compute_sampling_keys(rows.first_row_index + np.arange(len(probabilities)))
    indices = np.flatnonzero(keys < probabilities)
    sampled_curvatures = curvatures.take(indices, axis=1) / np.minimum(probabilities[indices], 1)
    return HessianRows(rows.positions.take(indices, axis=1), sampled_curvatures), diagonal
