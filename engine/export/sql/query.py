"""Assembly of a model's SELECT: the source table's columns, then `prediction` and any probabilities."""

from collections.abc import Iterable

from engine.core.errors import EngineError
from engine.data.levels import format_level
from engine.export.graph.estimators import translate_predictor
from engine.export.sql.dialects import DialectBuilder
from engine.export.sql.expressions import Dialect, build_case
from engine.export.sql.inputs import read_inputs
from engine.export.sql.lowering import lower_to_sql
from engine.export.sql.subqueries import render_query
from engine.prediction.predictor import Predictor

__all__ = ["Dialect", "export_sql"]

# SQLite repeats the computation for each output column, so the query's length is quadratic in the classes.
MAX_PROBABILITY_COLUMNS = 20
_POSTGRES_MAX_NAME_BYTES = 63


def export_sql(predictor: Predictor, dialect: Dialect, table: str, prefix: str = "") -> str:
    """Return a query in `dialect` that adds the predictions of `predictor` to each row of `table`.

    `table` is a name or schema.name, and `prefix` starts the name of each added column. All identifiers and
    strings are quoted, so none is interpreted as SQL. Raise `EngineError` if the model has free-text features
    or exceeds a limit of `dialect`, or if column names conflict.
    """
    predictor.encoder.require_no_text("SQL")
    builder = DialectBuilder(dialect)
    columns, is_unreadable = read_inputs(predictor.encoder, table, builder)
    graph = translate_predictor(predictor, must_bound_products=dialect == "postgres")
    prediction, *probabilities = lower_to_sql([graph.prediction, *graph.probabilities], columns, builder)
    outputs = {f"{prefix}prediction": prediction}
    if len(probabilities) <= MAX_PROBABILITY_COLUMNS:
        names = [f"{prefix}probability_{format_level(label)}" for label in predictor.target_encoding.classes]
        outputs |= zip(names, probabilities, strict=True)
    time_columns = [model_input.spelling.time_column for model_input in predictor.inputs]
    _check_column_names(dict.fromkeys([*columns, *filter(None, time_columns)]), outputs, dialect)
    outputs = {name: build_case((is_unreadable, None), otherwise=output) for name, output in outputs.items()}
    return render_query(table, outputs, dialect)


def _check_column_names(input_names: Iterable[str], output_names: Iterable[str], dialect: Dialect) -> None:
    """Raise `not_exportable` if `dialect` can't distinguish two of the columns that the query reads or adds.

    Postgres truncates a name, and the other dialects ignore the case of its ASCII letters.
    """
    column_by_key: dict[bytes, tuple[str, str]] = {}
    for role, names in (("input", input_names), ("output", output_names)):
        for name in names:
            key = name.encode()[:_POSTGRES_MAX_NAME_BYTES] if dialect == "postgres" else name.encode().lower()
            if key in column_by_key:
                existing_role, existing_name = column_by_key[key]
                hint = (
                    "Set `prefix` to rename the outputs, as in `prefix=model_`."
                    if role != existing_role
                    else "Export it for another dialect, or rename one and train again."
                )
                raise EngineError(
                    "not_exportable",
                    f"The {existing_role} {existing_name[:100]!r} and the {role} {name[:100]!r} "
                    f"would be the same column in {dialect}. {hint}",
                )
            column_by_key[key] = role, name
