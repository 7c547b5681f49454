"""Conversion of a `RawTable` to a Parquet file, with memory use independent of the row count.

Types are inferred from all rows, but most files need one pass: rows are converted with the plans inferred
from the first block while observations accumulate. The file is reread only if the final plans differ.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from app.ingest.columns.converter import ColumnConverter
from app.ingest.columns.notes import describe_target_ambiguity, iter_column_notes
from app.ingest.columns.type_inference import ColumnPlan, TypeInferrer
from app.ingest.formats.parquet import write_parquet
from app.ingest.layout.column_names import build_empty_columns_note, deduplicate_names
from app.ingest.layout.footer import RunningTotal
from app.ingest.layout.row_filter import iter_data_blocks
from app.ingest.options import ReadOptions
from app.ingest.raw_table import Block, RawTable, RowNotes, build_empty_file_error, limit_notes
from app.ingest.schemas import Note
from app.ingest.source_text import SourceInfo
from engine.data.column_names import NameMatcher
from engine.data.value_format import VALUE_FORMAT_ADAPTER

_PARALLEL_ROW_THRESHOLD = 10_000


@dataclass(frozen=True)
class WriteResult:
    """Metadata of a written Parquet file. The field names are columns of the `datasets` table."""

    rows: int
    group_rows: int
    size_bytes: int
    columns: list[dict[str, Any]]
    notes: list[dict[str, Any]]
    source: dict[str, Any]
    """The fields of `SourceInfo`."""


def write_table(
    table: RawTable,
    options: ReadOptions,
    path: Path,
    create_inferrer: Callable[..., TypeInferrer] = TypeInferrer,
) -> WriteResult:
    """Infer the column types of `table`, write its rows to the Parquet file `path`, and return metadata.

    `options` overrides the inference. `create_inferrer` takes the arguments of `TypeInferrer`.
    """
    names, rename_notes = deduplicate_names(table.names)
    name_matcher = NameMatcher(names)
    forced_types = {
        name_matcher.require_match(name, "`types`"): column_type
        for name, column_type in options.column_types.items()
    }
    inferrer = create_inferrer(names, forced_types, options, table.separator, table.line_label)
    float_indices = {i for i in table.float_candidates if forced_types.get(names[i], "number") == "number"}
    read_pass = _ReadPass(table, inferrer, set() if options.decimal_mark == "," else float_indices)
    rows_per_group = write_parquet(read_pass.iter_frames(), path)
    while next_pass := read_pass.plan_next_pass():
        read_pass, rows_per_group = next_pass, write_parquet(next_pass.iter_frames(), path)

    plans = read_pass.plans
    options.check_missing_option({plan.value_format for plan in plans.values() if plan.type == "number"})
    columns = {names[index]: read_pass.columns[index] for index in plans}
    number_names = {name for name, column in columns.items() if column.was_parsed_as_number}
    source = SourceInfo(
        options=options,
        separator=table.separator,
        is_workbook=table.is_human_editable and table.separator is None,
        column_indices={names[index]: index for index in plans},
        zoned_columns={name for name, column in columns.items() if column.observations.count_cells("zoned")},
        native_columns=set() if table.separator else number_names,
        integer_columns={name for name, column in columns.items() if column.has_integer_text},
        forced_columns=set(forced_types),
    )
    return WriteResult(
        read_pass.row_count,
        rows_per_group,
        path.stat().st_size,
        [read_pass.build_column_metadata(index) for index in plans],
        [note.model_dump() for note in limit_notes(read_pass.iter_notes(rename_notes))],
        source.model_dump(mode="json"),
    )


class _ReadPass:
    """One pass over `table` that observes and converts every block.

    The columns in `float_indices` may be parsed directly as numbers. A pass that follows `previous_pass` uses
    its plans, and the first pass infers them from the first block.
    """

    def __init__(
        self,
        table: RawTable,
        inferrer: TypeInferrer,
        float_indices: set[int],
        previous_pass: _ReadPass | None = None,
    ) -> None:
        """Prepare one pass over `table`, which converts its rows with the column types from `inferrer`.

        The columns in `float_indices` may be parsed directly as numbers. If `previous_pass` is set, its
        column types and formats are reused.
        """
        self._table, self._inferrer, self._float_indices = table, inferrer, float_indices
        self._notes, self._is_first = RowNotes(table.line_label), previous_pass is None
        self.row_count, self._has_final_plans = 0, False
        self.columns = [ColumnConverter() for _ in table.names]
        self.plans: dict[int, ColumnPlan] = previous_pass.plans if previous_pass else {}
        """By column index. A column with neither a name nor a value has no plan, and is dropped."""
        self._running_totals: list[RunningTotal] = [column.running_total for column in self.columns]
        if previous_pass and not previous_pass._is_first:
            # Reuse the second pass's sums; otherwise totals detection and the plans could oscillate forever.
            self._running_totals = previous_pass._running_totals

    def iter_frames(self) -> Iterator[tuple[pl.DataFrame, bool]]:
        """Yield `(frame, is_last)` for each converted block. Raise a 422 if the table has no data."""
        blocks = self._table.iter_blocks(self._float_indices, self._notes)
        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            for block, is_last in iter_data_blocks(self._table, blocks, self._running_totals, self._notes):
                # Polars uses one core per series and releases the GIL, so threads parallelize the columns.
                should_use_threads = (
                    block.cells.height > _PARALLEL_ROW_THRESHOLD and pl.String in block.cells.dtypes
                )
                frame = self._convert_block(block, is_last, pool.map if should_use_threads else map)
                self.row_count += block.cells.height
                if frame.width:
                    yield frame, is_last
        if not any(column.observations.count_cells("non_empty") for column in self.columns):
            raise build_empty_file_error()

    def plan_next_pass(self) -> _ReadPass | None:
        """Infer the column types and formats from all rows, and return a new pass if a reread is needed.

        Return None if this pass converted every cell as the final types and formats require. Raise a 422 if a
        column is ambiguous.
        """
        used_plans = self.plans
        if not self._has_final_plans:
            self.plans = self._infer_plans()
        for plan in self.plans.values():
            if plan.error is not None:
                raise plan.error
        text_indices = {
            index
            for index, plan in self.plans.items()
            if plan.type != "number" or plan.value_format.decimal_mark != "."
        }
        if (
            used_plans.keys() == self.plans.keys()
            and all(plan.has_same_conversion(used_plans[index]) for index, plan in self.plans.items())
            and not any(self.columns[index].was_parsed_as_number for index in text_indices)
        ):
            return None
        # Observations of a column read as text are complete, so the plans change at most once more.
        return _ReadPass(self._table, self._inferrer, self._float_indices - text_indices, self)

    def build_column_metadata(self, index: int) -> dict[str, Any]:
        """Return the stored metadata of the column at `index`."""
        name, plan, column = self._inferrer.names[index], self.plans[index], self.columns[index]
        value_format = replace(
            plan.value_format,
            utc_offset_minutes=column.observations.get_utc_offset(),
            headerless_width=self._table.headerless_width,
        )
        target_error = None
        if plan.type == "category" and self._inferrer.options.missing is None:
            target_error = describe_target_ambiguity(name, column.observations, self._table.line_label)
        metadata = {
            "name": name,
            "type": plan.type,
            "spelling": VALUE_FORMAT_ADAPTER.dump_python(value_format),
        }
        return metadata | {"unfit_target": target_error} | column.summary.to_dict()

    def iter_notes(self, rename_notes: Mapping[int, Note]) -> Iterator[Note]:
        """Yield the parsing notes on the layout, the rows and the columns.

        `rename_notes` maps the index of each renamed column to its note.
        """
        yield from self._table.notes
        yield from (row_notes := self._notes.build_notes())
        yield from (note for index, note in rename_notes.items() if index in self.plans)
        if dropped_indices := [index for index in range(len(self.columns)) if index not in self.plans]:
            yield build_empty_columns_note(dropped_indices)
        if [plan.type for plan in self.plans.values()] == ["category"]:
            hint = "If it should have more, set `separator` or save it as CSV."
            yield Note(code="one_column", message=f"The table has one column, of text. {hint}")
        row_note_keys = {(note.code, note.line) for note in row_notes}
        for index, plan in self.plans.items():
            notes = iter_column_notes(
                self._inferrer.names[index], plan, self.columns[index], self._table.line_label
            )
            yield from (note for note in notes if (note.code, note.line) not in row_note_keys)

    def _infer_plans(self) -> dict[int, ColumnPlan]:
        """Infer a type and format, by column index, from the cells read so far.

        Columns with neither a name nor a value are omitted.
        """
        plans = self._inferrer.infer_plans(
            [column.observations.flush_pending_cells() for column in self.columns]
        )
        return {
            index: plan
            for index, plan in enumerate(plans)
            if self._table.names[index].strip() or self.columns[index].observations.count_cells("non_empty")
        }

    def _convert_block(
        self, block: Block, is_last: bool, map_function: Callable[..., Iterator[Any]]
    ) -> pl.DataFrame:
        """Return `block` converted to the column types, and record its cells for type inference.

        `is_last` indicates the file's final block. `map_function` is `map` or an executor's `map`, and is
        applied over the columns.
        """
        names = self._inferrer.names
        observe_column = partial(
            ColumnConverter.observe_chunk, block=block, missing_values=self._inferrer.options.missing_values
        )
        chunks = list(map_function(observe_column, self.columns, block.cells))
        self._float_indices -= {
            i for i in self._float_indices if not self.columns[i].observations.is_float_parseable
        }
        if self._is_first and not self.row_count:
            self.plans, self._has_final_plans = self._infer_plans(), is_last
        values_by_name: dict[str | None, pl.Series] = {}

        def convert_column(index: int) -> tuple[str, pl.Series]:
            """Return the name and the converted values of the column at `index`."""
            plan = self.plans[index]
            times_of_day = values_by_name.get(plan.value_format.time_column)
            return names[index], self.columns[index].convert_chunk(chunks[index], plan, times_of_day, is_last)

        # A date column is converted after its time column.
        linked_indices = {index for index, plan in self.plans.items() if plan.value_format.time_column}
        for indices in (self.plans.keys() - linked_indices, linked_indices):
            values_by_name.update(map_function(convert_column, indices))
        return pl.DataFrame({names[index]: values_by_name[names[index]] for index in self.plans})
