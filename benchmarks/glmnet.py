"""R's glmnet as a benchmark peer. It is timed inside R, which excludes R's startup and data loading."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

_SCRIPT = """
suppressMessages(library(glmnet))
family <- commandArgs(TRUE)[1]; alpha <- as.numeric(commandArgs(TRUE)[2])
run_count <- as.numeric(commandArgs(TRUE)[3]); process_count <- as.numeric(commandArgs(TRUE)[4])
# A foreach backend of forked processes, as doMC provides, so that no further package is needed.
foreach::setDoPar(function(loop, expression, environment, data) parallel::mclapply(
    as.list(iterators::iter(loop)), function(variables) eval(expression, variables, environment),
    mc.cores = process_count))
numbers <- function(name) readBin(name, "double", file.size(name) / 8)
y <- numbers("y"); x <- matrix(numbers("x"), length(y))
lambdas <- numbers("lambdas"); folds <- numbers("folds")
fit <- function() {
    if (length(folds))
        cv.glmnet(x, y, family = family, alpha = alpha, lambda = lambdas, foldid = folds + 1,
            parallel = process_count > 1)$glmnet.fit
    else glmnet(x, y, family = family, alpha = alpha, lambda = lambdas)
}
seconds <- c()
while (length(seconds) <= run_count) {
    started <- Sys.time(); path <- fit()
    seconds <- c(seconds, as.numeric(Sys.time() - started, units = "secs"))
}
thetas <- if (is.list(coef(path))) do.call(cbind, coef(path)) else coef(path)
writeBin(c(median(seconds[-1]), as.vector(as.matrix(thetas))), "result")
"""


@cache
def is_installed():
    """Return whether `Rscript` is on the PATH and can load glmnet."""
    if not shutil.which("Rscript"):
        return False
    return subprocess.run(["Rscript", "-e", "library(glmnet)"], capture_output=True).returncode == 0


def measure_lambda_path(
    features, target, lambdas, *, family="gaussian", l1_ratio=1.0, fold_ids=(), run_count=5
):
    """Time glmnet's fit of `target` on `features` at `lambdas`, for `family` and `l1_ratio`.

    With `fold_ids` (one per row), the call is `cv.glmnet`, which is also timed with its folds on all cores.
    Return the median seconds of `run_count` calls after a warm-up, by configuration, and the coefficients
    with shape (lambdas, 1 + features).
    """
    process_counts, seconds_by_label = {"glmnet (one thread)": 1}, {}
    if len(fold_ids):
        process_counts["glmnet (folds in processes)"] = os.process_cpu_count()
    with tempfile.TemporaryDirectory() as directory:
        for name, values in {"x": features.T, "y": target, "lambdas": lambdas, "folds": fold_ids}.items():
            np.asarray(values, np.float64).tofile(Path(directory, name))
        Path(directory, "fit.R").write_text(_SCRIPT)
        for label, process_count in process_counts.items():
            arguments = map(str, (family, l1_ratio, run_count, process_count))
            subprocess.run(["Rscript", "fit.R", *arguments], cwd=directory, check=True)
            script_output = np.fromfile(Path(directory, "result"))
            seconds_by_label[label] = script_output[0]
    return seconds_by_label, script_output[1:].reshape(-1, 1 + features.shape[1])
