"""The `keep` columns of a batch job, which are copied to the output in their uploaded format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from app.core.storage import Store
from app.datasets.source import find_fractional_columns
from app.datasets.stored_dataset import StoredDataset
from app.ingest.values import numbers
from app.ingest.values.cells import is_missing_token
from app.predictions.dataset_inputs import ColumnBinding
from app.predictions.dataset_reader import Chunk, DatasetReader
from engine.data.table import DEFAULT_VALUE_FORMAT


@dataclass(frozen=True)
class PassthroughColumns:
    """The columns `names` of `dataset`. Those in `text_names` are returned as the source file's text."""

    dataset: StoredDataset
    names: Sequence[str]
    integer_names: set[str]
    text_names: list[str]

    @classmethod
    def from_dataset(
        cls, store: Store, dataset: StoredDataset, names: Sequence[str], bindings: Sequence[ColumnBinding]
    ) -> PassthroughColumns:
        """Describe how the columns `names` of `dataset` are copied to a batch job's output.

        A column is copied from the source text if its stored values may differ from it: numbers other than
        unformatted integers, times with a time zone, and dates that `bindings` reparse.
        """
        columns, source = dataset.schema.columns, dataset.source
        number_names = {name for name in names if columns[name].type == "number"}
        integer_names = number_names - set(find_fractional_columns(store, dataset, names))
        reread_names = {binding.name for binding in bindings if binding.needs_source_text}

        # Rereading formats a native number with the model's decimal comma, which the source didn't have.
        reformatted_names = {
            binding.name
            for binding in bindings
            if binding.model_input.spelling.decimal_mark == "," and source and not source.separator
        }

        def is_possibly_lossy(name: str) -> bool:
            """Return whether the text of column `name` may differ from its stored values."""
            if columns[name].type == "datetime":
                return name in dataset.zoned_columns or name in reread_names
            return name in number_names and not all(
                segment.source and name in segment.source.integer_columns
                for segment in dataset.list_segments()
            )

        text_names = [
            name
            for name in names
            if source and name not in source.native_columns | reformatted_names and is_possibly_lossy(name)
        ]
        return cls(dataset, names, integer_names, text_names)

    def retain_lossless_numbers(self, reader: DatasetReader, is_csv: bool) -> PassthroughColumns:
        """Return a copy that uses the stored numbers of each column whose output equals its source text.

        Such columns are removed from `text_names`. `reader` supplies the stored numbers and the source text,
        and `is_csv` is whether the output is CSV. A column qualifies only if its integers are formatted
        consistently: all like 2, or all like 2.0.
        """
        shortest_format_names = {
            name for name in self.text_names if self.dataset.schema.columns[name].type == "number"
        }
        float_format_names = set(shortest_format_names)
        for chunk in (
            reader.iter_chunks(list(shortest_format_names), self.dataset.group_rows)
            if shortest_format_names
            else ()
        ):
            shortest_format_names = {
                name
                for name in shortest_format_names
                if _is_formatting_lossless(chunk, name, numbers.format_numbers)
            }
            float_format_names = {
                name for name in float_format_names if _is_formatting_lossless(chunk, name, _format_floats)
            }
            if not (shortest_format_names or float_format_names):
                break
        lossless_names = float_format_names | (
            shortest_format_names & self.integer_names if is_csv else shortest_format_names
        )
        return replace(
            self,
            integer_names=self.integer_names - (float_format_names - shortest_format_names),
            text_names=[name for name in self.text_names if name not in lossless_names],
        )

    def select_columns(self, chunk: Chunk) -> list[pl.Series]:
        """Return the columns `names` of `chunk`, in their uploaded format."""
        return [
            chunk.texts[name]
            if name in self.text_names
            else self._restore_uploaded_format(chunk.stored[name])
            for name in self.names
        ]

    def _restore_uploaded_format(self, series: pl.Series) -> pl.Series:
        """Convert a stored column back to its uploaded form: boolean tokens, times of day or integers."""
        column = self.dataset.schema.columns[series.name]
        if column.type == "boolean" and column.value_format.words != DEFAULT_VALUE_FORMAT.words:
            return pl.Series(series.name, column.value_format.words).gather(series.cast(pl.UInt32))
        if column.value_format.clock_only:
            return series.dt.time()
        return series.cast(pl.Int64) if series.name in self.integer_names else series


def _format_floats(values: pl.Series) -> pl.Series:
    """Format the floats `values` as text, with a decimal point even in integral values ("2.0")."""
    return values.cast(pl.String)


def _is_formatting_lossless(chunk: Chunk, name: str, format_values: Callable[[pl.Series], pl.Series]) -> bool:
    """Return whether `format_values` reproduces the source text of column `name` in `chunk`.

    It is applied to the column's stored numbers. Missing-value tokens, such as NA, are ignored.
    """
    texts = chunk.texts[name]
    return bool(is_missing_token(texts.filter(texts.ne_missing(format_values(chunk.stored[name])))).all())
