"""Test of the bike sharing example and the automatic comparison, on a real server."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.support.api import run_job, upload_dataset
from tests.support.server import ROOT


@pytest.mark.slow
def test_bike_sharing_example_and_automatic_comparison_meet_rmsle_bounds(server, public_data, tmp_path):
    data_directory, output_path = public_data / "bike", tmp_path / "submission.csv"
    command = [
        sys.executable,
        ROOT / "examples" / "bike_sharing.py",
        data_directory,
        "--url",
        server.url,
        "--data-dir",
        server.data_dir,
        "--output",
        output_path,
    ]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    example_rmsle = float(re.search(r"^polynomial \+ \w+ +([\d.]+)$", stdout, re.MULTILINE)[1])
    assert example_rmsle < 0.34

    # UCI's file has the counts that Kaggle withheld.
    submission, uci_table = pd.read_csv(output_path), pd.read_csv(data_directory / "hour.csv")
    assert submission["datetime"].equals(pd.read_csv(data_directory / "kaggle_test.csv")["datetime"])
    actual = uci_table["cnt"][uci_table["dteday"].str[-2:] >= "20"].to_numpy()
    assert np.sqrt(np.mean((np.log1p(submission["count"]) - np.log1p(actual)) ** 2)) < 0.437

    dataset = upload_dataset(server.client, data_directory / "kaggle_train.csv")["id"]
    spec = {"target": "count", "exclude": ["casual", "registered"], "metric": "rmsle"}
    best_entry = run_job(server.client, "compare", dataset=dataset, **spec)["result"]["leaderboard"][0]
    assert best_entry["score"] < example_rmsle + 0.02
