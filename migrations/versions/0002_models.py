"""Create the tables for models, their scores, versions and aliases, and the change log."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Create the model tables, then the alias tables that reference them."""
    _create_model_tables()
    _create_alias_tables()


def _create_model_tables() -> None:
    """Create the tables of models, their contents and scores, and the version counters."""
    op.create_table(
        "models",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text),
        sa.Column("version", sa.BigInteger),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("target", sa.Text, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Column("dataset_id", sa.Text),
        sa.Column("job_id", sa.Text),
        sa.Column("submitted_at", sa.Double, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.UniqueConstraint("name", "version"),
        sa.Index("ix_models_name_id", "name", "id"),
        sa.Index("ix_models_dataset_id_id", "dataset_id", "id"),
    )
    op.create_table(
        "model_contents",
        sa.Column("model_id", sa.Text, sa.ForeignKey("models.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("input_types", sa.JSON, nullable=False),
        sa.Column("predictor", sa.LargeBinary, nullable=False),
        sa.Column("record", sa.LargeBinary),
    )
    op.create_table(
        "model_scores",
        sa.Column("model_id", sa.Text, sa.ForeignKey("models.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("metric", sa.Text, primary_key=True),
        sa.Column("loss", sa.Double, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("dataset_id", sa.Text),
        sa.Index("ix_model_scores_metric_loss_model_id", "metric", "loss", "model_id"),
        sa.Index("ix_model_scores_name_metric_loss_model_id", "name", "metric", "loss", "model_id"),
        sa.Index(
            "ix_model_scores_dataset_id_metric_loss_model_id", "dataset_id", "metric", "loss", "model_id"
        ),
    )
    op.create_table(
        "model_versions",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
    )


def _create_alias_tables() -> None:
    """Create the alias table, the change log and the single-row revision counter."""
    op.create_table(
        "model_aliases",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("alias", sa.Text, primary_key=True),
        sa.Column("model_id", sa.Text, sa.ForeignKey("models.id"), nullable=False, index=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("set_by", sa.BigInteger, nullable=False),
        sa.Column("updated_at", sa.Double, nullable=False, index=True),
    )
    op.create_table(
        "model_changes",
        sa.Column("revision", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("name", sa.Text),
        sa.Column("alias", sa.Text),
        sa.Column("model_id", sa.Text),
        sa.Column("version", sa.BigInteger),
        sa.Column("previous_version", sa.BigInteger),
        sa.Column("replaces", sa.BigInteger),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("changed_at", sa.Double, nullable=False),
        sa.Index("ix_model_changes_name_alias_revision", "name", "alias", "revision"),
    )
    registry = op.create_table(
        "model_registry",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(registry, [{"id": 1, "revision": 0}])
