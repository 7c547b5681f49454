"""Test helpers that train a decision tree and predict with it."""

from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model


def fit_tree(columns, spec=None, **model):
    """Train a tree on `columns` with target `y`, the spec fields `spec` and the model options `model`.

    By default it is neither pruned nor validated.
    """
    fields = {"target": "y", "validation": {"kind": "none"}, **(spec or {})}
    fields["model"] = {"kind": "tree", "prune": 0, **model}
    return train_model(Table.from_arrays(columns), TrainingSpec.model_validate(fields))


def find_leaves(trained_model, columns):
    """Return the leaf index of each row of `columns` in the tree of `trained_model`."""
    predictor = trained_model.predictor
    return predictor.estimator.find_leaves(predictor.encoder.encode_table(Table.from_arrays(columns)))


def predict_expected_values(trained_model, columns):
    """Return the leaf value of each row of `columns` in the tree of `trained_model`."""
    return trained_model.predictor.estimator.get_node_values(find_leaves(trained_model, columns))
