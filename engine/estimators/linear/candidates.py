"""Batched prediction for several linear models, with one product with the design matrix."""

from dataclasses import dataclass

from engine.core.arrays import ALL_ROWS, Floats, Integers
from engine.data.design_matrix import EncodedBlock
from engine.glm.family import Family
from engine.solvers.design_operator import DesignOperator


@dataclass(frozen=True)
class LinearModels:
    """Implements `ModelSet` for several θ of one family."""

    thetas: Floats  # (models, 1 + terms, outputs)
    family: Family

    def __len__(self) -> int:
        """Return the number of coefficient arrays in `thetas`."""
        return len(self.thetas)

    def predict_expected_values(
        self, block: EncodedBlock, row_selector: slice | Integers = ALL_ROWS
    ) -> Floats:
        """Return each model's predicted means for `row_selector` of `block`: (models, rows[, classes])."""
        model_count, coefficient_count, output_count = self.thetas.shape
        scores = DesignOperator(block.design).compute_scores(
            self.thetas.swapaxes(1, 2).reshape(-1, coefficient_count), row_selector
        )
        if block.offset is not None:
            scores += block.offset[row_selector]
        return self.family.compute_mean(
            scores if output_count == 1 else scores.reshape(model_count, output_count, -1).swapaxes(1, 2)
        )
