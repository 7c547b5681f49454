"""Row selection, fold assignment and encoder fitting: the steps that precede estimator fitting."""
