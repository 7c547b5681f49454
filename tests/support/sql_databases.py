"""Real databases on which tests run exported SQL."""

import numpy as np

from engine.export.sql.query import export_sql

TABLE_NAME = 'new "rows"; --'
SQL_TYPE_BY_DTYPE_KIND = {
    "f": "double precision",
    "i": "integer",
    "b": "boolean",
    "M": "timestamp",
    "O": "text",
    "U": "text",
}


def quote_identifier(name):
    """Quote `name` as a SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


class Database:
    """A database connection that loads a test table and runs exported queries on it."""

    def __init__(self, dialect, connection):
        """Wrap the open database `connection`, whose SQL dialect is `dialect`."""
        self.dialect, self.connection = dialect, connection

    def load_table(self, values_by_column, **types):
        """Recreate `TABLE_NAME` from `values_by_column`. `types` overrides SQL types by column name."""
        arrays = {name: np.asarray(values) for name, values in values_by_column.items()}
        column_definitions = [
            f"{quote_identifier(name)} {types.get(name, SQL_TYPE_BY_DTYPE_KIND[array.dtype.kind])}"
            for name, array in arrays.items()
        ]
        self.connection.execute(f"DROP TABLE IF EXISTS {quote_identifier(TABLE_NAME)}")
        self.connection.execute(
            f"CREATE TABLE {quote_identifier(TABLE_NAME)} ({', '.join(column_definitions)})"
        )
        rows = zip(*(array.tolist() for array in arrays.values()), strict=True)
        values_sql = ", ".join(f"({', '.join(map(self.format_literal, row))})" for row in rows)
        self.connection.execute(f"INSERT INTO {quote_identifier(TABLE_NAME)} VALUES {values_sql}")

    @staticmethod
    def format_literal(value):
        """Format `value` as a SQL literal, with NULL for None or NaN."""
        if value is None or value != value:
            return "NULL"
        if isinstance(value, int | float):
            return f"{value:.17e}" if isinstance(value, float) else str(value)
        return "'" + str(value).replace("'", "''") + "'"

    def run_exported_query(self, predictor, **options):
        """Export `predictor` as SQL with `options`, run it on the test table, and return columns by name."""
        cursor = self.connection.execute(export_sql(predictor, self.dialect, TABLE_NAME, **options))
        names = [column[0] for column in cursor.description]
        return dict(zip(names, map(list, zip(*cursor.fetchall(), strict=True)), strict=True))
