"""Build a submission for Kaggle's Bike Sharing Demand from its two files, using only the HTTP API.

    fitwell serve &
    python examples/bike_sharing.py DIRECTORY

The data is Capital Bikeshare's, collected by Fanaee-T and Gama (2013).
The key is FITWELL_KEY or, for a loopback URL, local.key in the server's data directory.
"""

import argparse
import csv
import os
import sys
from pathlib import Path

import httpx

WAIT_HEADERS = {"Prefer": "wait=50"}

# `casual` and `registered` add up to the target, and the test file lacks them, so neither is a feature.
SHARED_SPEC = {
    "target": "count",
    "derive": {name: f"{name}(datetime)" for name in ("hour", "weekday", "month", "year")},
    "features": [
        *("hour", "weekday", "month", "year", "holiday", "workingday", "weather"),
        *("temp", "atemp", "humidity", "windspeed"),
    ],
    "clip": [0, None],
    "validation": {"kind": "holdout", "fraction": 0.2},
    "metric": "rmsle",
}
# RMSLE is the RMSE of log1p(count), so the models are fitted on that scale.
CATEGORICAL_SPEC = {
    "target_transform": "log1p",
    "categorical": ["hour", "weekday", "month", "year", "weather"],
}
POLYNOMIAL_SPEC = CATEGORICAL_SPEC | {
    "basis": [{"kind": "polynomial", "columns": ["temp", "humidity", "windspeed"], "degree": 3}],
    "interactions": [["hour", "workingday"], ["hour", "weekday"], ["hour", "temp"], ["year", "month"]],
}
CANDIDATES = [
    {"label": "scaled linear", "model": {"penalty": "none", "standardize": True}},
    {"label": "log target, levels", **CATEGORICAL_SPEC},
    {"label": "polynomial + ridge", **POLYNOMIAL_SPEC, "model": {"penalty": "ridge"}},
    {"label": "polynomial + lasso", **POLYNOMIAL_SPEC, "model": {"penalty": "lasso"}},
]


def read_json(response):
    """Return `response`'s JSON body, or exit with its error detail."""
    if response.is_error:
        sys.exit(f"{response.request.url.path}: {response.json()['detail']}")
    return response.json()


def find_kaggle_file(directory, name):
    """Return the first file in `directory` that matches *`name`.csv, or exit."""
    paths = sorted(directory.glob(f"*{name}.csv"))
    if not paths:
        sys.exit(f"{directory} has no {name}.csv")
    return paths[0]


def find_api_key(url, data_dir):
    """Return the API key: FITWELL_KEY, or for a loopback `url` the local key in `data_dir`, or None."""
    key, key_file = os.environ.get("FITWELL_KEY"), data_dir / "local.key"
    if not key and is_loopback(url) and key_file.exists():
        return key_file.read_text().strip()
    return key


def is_loopback(url):
    """Return whether `url`'s host is this machine."""
    return httpx.URL(url).host in ("localhost", "127.0.0.1", "::1")


def run_comparison(client, train_path):
    """Upload `train_path`, compare `CANDIDATES` on it and return the job's result; exit if the job fails."""
    dataset = read_json(
        client.post("/datasets", params={"name": "bike-sharing"}, content=train_path.read_bytes())
    )
    request = {"dataset": dataset["id"], **SHARED_SPEC, "candidates": CANDIDATES}
    job = read_json(client.post("/jobs/compare", json=request, headers=WAIT_HEADERS))
    while job["status"] in ("queued", "running"):
        job = read_json(client.get(f"/jobs/{job['id']}", headers=WAIT_HEADERS))
    if job["status"] != "succeeded":
        sys.exit(job["error"]["detail"] if job["error"] else f"The comparison was {job['status']}.")
    return job["result"]


def write_submission(client, model_id, test_path, output_path):
    """Predict `test_path` with `model_id`, write the submission to `output_path`, return its row count."""
    response = client.post(
        f"/models/{model_id}/predict", content=test_path.read_bytes(), headers={"Content-Type": "text/csv"}
    )
    with (
        test_path.open(newline="", encoding="utf-8-sig") as source,
        output_path.open("w", newline="") as submission,
    ):
        timestamps = [row["datetime"] for row in csv.DictReader(source)]
        count_texts = [f"{rental_count:.2f}" for rental_count in read_json(response)["predictions"]]
        csv.writer(submission).writerows([("datetime", "count"), *zip(timestamps, count_texts, strict=True)])
    return len(timestamps)


def main():
    """Compare the candidates, print the leaderboard and write the best model's submission."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="contains train.csv and test.csv")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--data-dir", type=Path, default=os.environ.get("FITWELL_DATA_DIR") or "fitwell-data")
    parser.add_argument("--output", type=Path, default=Path("submission.csv"))
    options = parser.parse_args()
    train_path, test_path = (find_kaggle_file(options.directory, name) for name in ("train", "test"))
    headers = (
        {"Authorization": f"Bearer {key}"} if (key := find_api_key(options.url, options.data_dir)) else {}
    )

    base_url = f"{options.url.rstrip('/')}/api/v1"
    # A proxy from the environment must not receive the local key.
    with httpx.Client(
        base_url=base_url, headers=headers, timeout=120, trust_env=not is_loopback(base_url)
    ) as client:
        result = run_comparison(client, train_path)
        print(f"{'model':<22}validation RMSLE")
        for candidate in result["leaderboard"]:
            print(
                f"{candidate['label']:<22}"
                + (candidate["error"]["detail"] if candidate["error"] else f"{candidate['score']:.4f}")
            )
        row_count = write_submission(client, result["best_model_id"], test_path, options.output)
    print(f"Wrote {row_count:,} predictions by {result['best_label']!r} to {options.output}")


if __name__ == "__main__":
    try:
        main()
    except httpx.TransportError as error:
        sys.exit(f"Can't reach {error.request.url}: {error}. Is `fitwell serve` running?")
