"""Queries that compute an expression graph in stages, for each row of a table."""

from collections.abc import Iterable, Mapping
from functools import cache, partial

from engine.core.errors import EngineError
from engine.export.sql.expressions import SOURCE, Dialect, Sql, quote_identifier
from engine.export.sql.stages import STEP_PREFIX, Stage, split_into_stages

# Postgres inlines the stages as nested subqueries, and its planning time is at least quadratic in the depth.
_MAX_NESTED_STAGES = 16
# Without an OFFSET clause, the planner inlines each step at every use.
_OPTIMIZATION_FENCES = {"sqlite": " LIMIT -1 OFFSET 0", "postgres": " OFFSET 0", "duckdb": ""}
_MAX_COLUMNS = {"sqlite": 2_000, "postgres": 1_664}


def render_query(table: str, outputs: Mapping[str, Sql], dialect: Dialect) -> str:
    """Return a SELECT in `dialect` of the columns of `table`, then `outputs` by name.

    If `table` has a column with an output's name, the database rejects the query and names that column.
    Otherwise a client that reads the result by name would get the table's column.
    """
    source, names = _render_source_table(table), list(map(quote_identifier, outputs))
    if dialect == "duckdb":
        stages, texts = split_into_stages(list(outputs.values()), dialect)
        fields = ", ".join(f"{name} := {text}" for name, text in zip(names, texts, strict=True))
        query = _render_duckdb_query(source, stages, f"UNNEST(STRUCT_INSERT({SOURCE}, {fields}))")
        return f"SELECT * FROM ({query}) AS scored"
    # The references to `names` are unqualified, so they are ambiguous if `table` has such a column.
    if dialect == "postgres":
        stages, texts = split_into_stages(list(outputs.values()), dialect)
        query = _render_correlated_subquery(stages, _render_aliases(texts, names), dialect)
        return f"SELECT {SOURCE}.*, {', '.join(names)} FROM {source} CROSS JOIN LATERAL ({query}) AS scored"
    # SQLite has no lateral join, so each output is a separate subquery.
    subqueries = [_render_scalar_subquery(output, dialect) for output in outputs.values()]
    return (
        f"SELECT {SOURCE}.*, {_render_aliases(subqueries, names)} FROM {source} "
        f"CROSS JOIN (SELECT {_render_aliases(['1'] * len(names), names)}) AS reserved "
        f"WHERE {' AND '.join(names)}"
    )


def build_subquery_value(value: Sql, dialect: Dialect) -> Sql:
    """Wrap `value`, which must read only the source table's columns, in a scalar subquery.

    Its intermediate columns then don't count towards the column limit of `dialect`, and are computed only in
    the CASE branch that uses them. For DuckDB, which needs neither, return `value` unchanged.
    """
    if dialect == "duckdb":
        return value
    # The outer `Sql` has an operand, so it becomes a step if it is used more than once.
    return Sql(lambda _, text: text, (Sql(cache(partial(_render_scalar_subquery, value))),))


def build_exists(condition: Sql, table: str) -> Sql:
    """Build the condition that some row of `table` satisfies `condition`. It is evaluated once per query."""

    def render_exists(dialect: Dialect) -> str:
        """Return `EXISTS(SELECT 1 FROM table WHERE condition)` in `dialect`."""
        source = _render_source_table(table)
        if dialect != "duckdb":
            return f"EXISTS(SELECT 1 FROM {source} WHERE {_render_scalar_subquery(condition, dialect)})"
        stages, [text] = split_into_stages([condition], dialect)
        return f"EXISTS({_render_duckdb_query(source, stages, '1')} WHERE {text})"

    return Sql(cache(render_exists))


def _render_scalar_subquery(value: Sql, dialect: Dialect) -> str:
    """Return a parenthesised subquery in `dialect` that computes `value` for the outer query's row."""
    stages, [text] = split_into_stages([value], dialect)
    return f"({_render_correlated_subquery(stages, text, dialect)})"


def _render_correlated_subquery(stages: list[Stage], select_list: str, dialect: Dialect) -> str:
    """Return a subquery in `dialect` that computes `stages` for the outer query's row, then `select_list`.

    A stage is one CTE of intermediate columns. Raise `EngineError` if a stage exceeds the column limit.
    """
    stage_columns = [[*sorted(stage.forwarded_names), *stage.steps] for stage in stages]
    for columns in reversed(stage_columns):
        _check_column_count(len(columns), dialect)
    return _render_cte_chain(stage_columns, select_list, None, dialect)


def _render_duckdb_query(source: str, stages: list[Stage], select_list: str) -> str:
    """Return a query that adds `stages` as columns to the rows of `source`, and selects `select_list`.

    A row is packed into the struct `SOURCE`, so that its names can't conflict with the steps. DuckDB would
    rewrite a correlated subquery as a join, which loses the row order.
    """
    stage_columns = [[f"STRUCT_PACK(*COLUMNS(*)) AS {SOURCE}"], *(["*", *stage.steps] for stage in stages)]
    return _render_cte_chain(stage_columns, select_list, source, "duckdb")


def _render_cte_chain(
    stage_columns: list[list[str]], select_list: str, source: str | None, dialect: Dialect
) -> str:
    """Return one CTE per list in `stage_columns`, each reading the previous one, then `select_list`.

    The first CTE reads `source`, which may be None.
    """
    ctes, from_clause = [], f" FROM {source}" if source else ""
    for stage_number, columns in enumerate(stage_columns, 1):
        name = f"{STEP_PREFIX}stage_{stage_number}"
        is_materialized = dialect == "postgres" and stage_number % _MAX_NESTED_STAGES == 0
        query = f"SELECT {', '.join(columns)}{from_clause}{_OPTIMIZATION_FENCES[dialect]}"
        ctes.append(f"{name} AS {'MATERIALIZED ' if is_materialized else ''}({query})")
        from_clause = f" FROM {name}"
    with_clause = f"WITH {', '.join(ctes)} " if ctes else ""
    return f"{with_clause}SELECT {select_list}{from_clause}"


def _render_aliases(texts: Iterable[str], names: Iterable[str]) -> str:
    """Return the select list `text AS name, …` of the expressions `texts` and the quoted `names`."""
    return ", ".join(f"{text} AS {name}" for text, name in zip(texts, names, strict=True))


def _render_source_table(name: str) -> str:
    """Parse `name` as [[catalog.]schema.]table, and return it quoted, with the alias `SOURCE`.

    Raise `EngineError` if `name` is malformed, or is unqualified and starts with `STEP_PREFIX`.
    """
    name_components = name.split(".")
    if len(name_components) > 3 or not all(name_components):
        raise EngineError("invalid_option", f"`table` is {name[:100]!r}, but must be a name or schema.name.")
    if len(name_components) == 1 and name.lower().startswith(STEP_PREFIX):
        raise EngineError(
            "invalid_option",
            f"`table` is {name[:100]!r}, but the query's internal names start with {STEP_PREFIX!r}. "
            "Specify it as schema.name.",
        )
    return f"{'.'.join(map(quote_identifier, name_components))} AS {SOURCE}"


def _check_column_count(column_count: int, dialect: Dialect) -> None:
    """Raise `EngineError` if `column_count` exceeds the column limit of `dialect`."""
    if column_count > _MAX_COLUMNS[dialect]:
        raise EngineError(
            "not_exportable",
            f"The query needs {column_count:,} intermediate columns, but {dialect} allows "
            f"{_MAX_COLUMNS[dialect]:,}. Export it for duckdb, or use a smaller model.",
        )
