"""Property test: a model predicts the same values however its training and request files are saved."""

import io
import random
import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest

from tests.support.api import make_unique_name, run_job, train_model, upload_dataset
from tests.support.format_predictions import EXACT_FIT, post_csv


@dataclass(frozen=True)
class FileFormat:
    """The file format and value formats for serializing the rows from `generate_rows`."""

    file_format: str = "csv"
    separator: str = ","
    decimal_mark: str = "."
    has_thousands_separator: bool = False
    date_format: str = "%Y-%m-%d"
    offset_minutes: int | None = None
    percent_suffix: str = ""
    boolean_tokens: tuple = ("false", "true")
    code_rewrites: tuple = ()

    @classmethod
    def generate_random_format(cls, rng):
        """Return a combination of file, number, date and boolean formats that is sampled from `rng`."""
        return cls(
            rng.choice(["csv", "csv", "csv", "parquet", "jsonl", "xlsx"]),
            rng.choice(",;\t"),
            rng.choice(".,"),
            rng.random() < 0.6,
            rng.choice(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m-%d-%Y", "%d %b %Y"]),
            rng.choice([None, 0, -420, 330]),
            rng.choice(["", "%", "%"]),
            rng.choice([("false", "true"), ("No", "Yes"), ("0", "1"), ("FALSCH", "WAHR")]),
            rng.choice([(), (("2", "2.0"),), (("007", "7"),)]),
        )

    @property
    def date_order(self):
        """The field order of `date_format`: "dmy", "mdy", or None for a leading year or a month name."""
        return {"%d%m": "dmy", "%m%d": "mdy"}.get(self.date_format[:2] + self.date_format[3:5])

    def format_row(self, row, local_offset_minutes):
        """Return `row` with each value as text in this format.

        `local_offset_minutes` is the UTC offset of the row's naive timestamp, or None if unknown.
        """
        separator_translation = str.maketrans(",.", ".,") if self.decimal_mark == "," else {}
        timestamp = self.convert_time(row["when"], local_offset_minutes)
        return {
            "amount": format(row["amount"], "," * self.has_thousands_separator).translate(
                separator_translation
            ),
            "rate": f"{row['rate']}{self.percent_suffix}".translate(separator_translation),
            "when": timestamp.strftime(f"{self.date_format} %H:%M%:z"),
            "member": self.boolean_tokens[row["member"]],
            "code": dict(self.code_rewrites).get(row["code"], row["code"]),
            "y": str(row["y"]),
        }

    def convert_time(self, timestamp, local_offset_minutes):
        """Return the naive `timestamp` converted from UTC offset `local_offset_minutes` to `offset_minutes`.

        If either offset is None, the clock time is unchanged. Without `offset_minutes`, it remains naive.
        """
        if self.offset_minutes is None:
            return timestamp
        shift_minutes = 0 if local_offset_minutes is None else self.offset_minutes - local_offset_minutes
        return (timestamp + timedelta(minutes=shift_minutes)).replace(
            tzinfo=timezone(timedelta(minutes=self.offset_minutes))
        )

    def serialize_rows(self, rows, local_offset_minutes):
        """Return `rows` as the bytes of a file in this format. Except in CSV, `amount` is a native number.

        `local_offset_minutes` is the UTC offset of the naive timestamps in `rows`, or None if unknown.
        """
        frame = pl.DataFrame([self.format_row(row, local_offset_minutes) for row in rows])
        if self.file_format == "csv":
            return frame.write_csv(separator=self.separator).encode()
        frame, file = frame.with_columns(amount=pl.Series([row["amount"] for row in rows])), io.BytesIO()
        {"parquet": frame.write_parquet, "jsonl": frame.write_ndjson, "xlsx": frame.write_excel}[
            self.file_format
        ](file)
        return file.getvalue()


def generate_rows(rng):
    """Return 120 random rows of a regression table with the target `y`.

    In the first four rows, amounts have an ambiguous decimal mark, dates have an ambiguous day and month
    order, and category codes are numeric.
    """
    rows = []
    for index in range(120):
        codes = ["1.1", "1.10"] if index < 4 else ["1.1", "1.10", "2", "007", "A7"]
        row = {
            "amount": rng.randrange(1001, 9999, 2) / 1000 if index < 4 else rng.randrange(1, 20_000, 2) / 4,
            "rate": rng.randrange(1, 200, 2) / 2,
            "when": datetime(
                2023, rng.randint(1, 12), rng.randint(2, 11 if index < 4 else 28), rng.randrange(24)
            ),
            "member": rng.random() < 0.5,
            "code": rng.choice(codes),
        }
        score = row["amount"] / 9 + row["rate"] + 7 * row["when"].hour + 20 * row["when"].month
        rows.append(row | {"y": round(score + 30 * row["member"] + 40 * len(row["code"]) + rng.gauss(0, 5))})
    return rows


def has_ambiguous_amounts(rows):
    """Return whether every `amount` in `rows` is like 1.125, where "." may be a thousands separator."""
    return all(re.fullmatch(r"[1-9]\.[0-9]{3}", str(row["amount"])) for row in rows)


def compute_expected_rows(rows, training_format, request_format, has_native_amounts):
    """Return the values that a model of `training_format` reads from `rows` sent in `request_format`.

    An ambiguous column is read in the training format: 1.125 becomes 1125 under the opposite decimal mark,
    unless `has_native_amounts`, and day and month are swapped under the opposite date order.
    """
    is_trained_on_text = training_format.file_format == "csv"
    has_different_decimal_mark = (
        is_trained_on_text
        and training_format.has_thousands_separator
        and training_format.decimal_mark != request_format.decimal_mark
    )
    if has_different_decimal_mark and not has_native_amounts and has_ambiguous_amounts(rows):
        rows = [row | {"amount": round(row["amount"] * 1000)} for row in rows]
    timestamps = [request_format.convert_time(row["when"], training_format.offset_minutes) for row in rows]
    if {training_format.date_order, request_format.date_order} == {"dmy", "mdy"} and all(
        timestamp.day <= 12 for timestamp in timestamps
    ):
        shifts = [
            timestamp.replace(month=timestamp.day, day=timestamp.month) - timestamp
            for timestamp in timestamps
        ]
        rows = [row | {"when": row["when"] + shift} for row, shift in zip(rows, shifts, strict=True)]
    return rows


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_predict_with_random_value_formats_matches_least_squares_in_every_interface(server, seed):
    client, rng, name = server.client, random.Random(seed), make_unique_name()
    all_rows, training_format, request_format = (
        generate_rows(rng),
        FileFormat.generate_random_format(rng),
        FileFormat.generate_random_format(rng),
    )
    rows = all_rows[:4] if seed % 2 else rng.sample(all_rows[4:], rng.choice([3, 110]))
    derived_formulas = {"h": "hour(when)", "m": "month(when)"}
    spec = EXACT_FIT | {
        "derive": derived_formulas,
        "features": ["amount", "rate", "h", "m", "member", "code"],
    }
    dataset = upload_dataset(client, training_format.serialize_rows(all_rows, training_format.offset_minutes))
    model_id = train_model(client, dataset, "y", name=name, **spec)["model_id"]

    def build_design_matrix(rows):
        """Return the five numeric features and five code indicators of `rows`, shape (rows, 10)."""
        return np.array(
            [
                [row["amount"], row["rate"], row["when"].hour, row["when"].month, row["member"]]
                + [row["code"] == code for code in ("1.1", "1.10", "2", "007", "A7")]
                for row in rows
            ]
        )

    theta = np.linalg.lstsq(build_design_matrix(all_rows), [row["y"] for row in all_rows])[0]

    def post_to_online_interfaces(file_format_spec):
        """Send `rows` in `file_format_spec` as JSON, CSV and tensors, and return the three responses."""
        text_rows = [file_format_spec.format_row(row, training_format.offset_minutes) for row in rows]
        tensors = [
            {"name": key, "datatype": "BYTES", "shape": [len(rows)], "data": [row[key] for row in text_rows]}
            for key in text_rows[0]
        ]
        csv_body = replace(file_format_spec, file_format="csv").serialize_rows(
            rows, training_format.offset_minutes
        )
        return (
            client.post(f"/models/{model_id}/predict", json={"rows": text_rows}),
            post_csv(client, model_id, csv_body),
            server.root.post(f"/v2/models/{name}/infer", json={"inputs": tensors}),
        )

    if request_format.percent_suffix and not training_format.percent_suffix:
        content = request_format.serialize_rows(rows, training_format.offset_minutes)
        explicit_format_dataset = upload_dataset(
            client,
            content,
            decimal=request_format.decimal_mark,
            date_order=request_format.date_order or "ymd",
        )
        for response in (
            *post_to_online_interfaces(request_format),
            client.post("/jobs/predict", json={"model": model_id, "dataset": explicit_format_dataset["id"]}),
            client.post(f"/models/{model_id}/evaluate", json={"dataset": explicit_format_dataset["id"]}),
        ):
            assert response.status_code == 422
            assert "30 or 0.3" in response.text
        request_format = replace(request_format, percent_suffix="")

    expected = (
        build_design_matrix(compute_expected_rows(rows, training_format, request_format, False)) @ theta
    )
    timestamps = [request_format.convert_time(row["when"], training_format.offset_minutes) for row in rows]
    is_date_ambiguous = (
        request_format.date_order
        and not training_format.date_order
        and all(timestamp.day <= 12 for timestamp in timestamps)
    )
    for response in post_to_online_interfaces(request_format):
        if response.status_code == 422 and is_date_ambiguous:
            assert "day first" in response.text
            continue
        assert response.status_code == 200, response.text
        body = response.json()
        np.testing.assert_allclose(body.get("predictions") or body["outputs"][0]["data"], expected, rtol=1e-7)

    content = request_format.serialize_rows(rows, training_format.offset_minutes)
    expected_rows, options = (
        compute_expected_rows(rows, training_format, request_format, request_format.file_format != "csv"),
        {},
    )
    # An upload has no model to resolve an ambiguity. An explicit option then overrides the model's format.
    while (response := client.post("/datasets", content=content, params=options)).status_code == 422:
        option, column, is_ambiguous = {
            "ambiguous_date": ("date_order", "when", all(timestamp.day <= 12 for timestamp in timestamps)),
            "ambiguous_number": ("decimal", "amount", has_ambiguous_amounts(rows)),
        }[response.json()["code"]]
        assert is_ambiguous
        assert option not in options
        options[option] = request_format.decimal_mark if option == "decimal" else request_format.date_order
        expected_rows = [
            row | {column: original_row[column]}
            for row, original_row in zip(expected_rows, rows, strict=True)
        ]
    expected, dataset = build_design_matrix(expected_rows) @ theta, response.raise_for_status().json()
    job = run_job(client, "predict", model=model_id, dataset=dataset["id"], keep=["code"])
    assert job["status"] == "succeeded", job["error"]
    output = pl.read_csv(client.get(f"/jobs/{job['id']}/output").content, infer_schema=False)
    np.testing.assert_allclose(output["prediction"].cast(pl.Float64), expected, rtol=1e-7)
    assert output["code"].to_list() == [request_format.format_row(row, None)["code"] for row in rows]
    evaluation = client.post(f"/models/{model_id}/evaluate", json={"dataset": dataset["id"]}).json()
    assert evaluation["metrics"]["mae"] == pytest.approx(np.abs(expected - [row["y"] for row in rows]).mean())
