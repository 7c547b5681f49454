"""Add indexes for listing models by both name and dataset, when only the combination is selective."""

from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    """Index `models` and `model_scores` by name, dataset id and sort columns."""
    for table, sort_columns in (("models", ["id"]), ("model_scores", ["metric", "loss", "model_id"])):
        columns = ["name", "dataset_id", *sort_columns]
        op.create_index(f"ix_{table}_{'_'.join(columns)}", table, columns)
