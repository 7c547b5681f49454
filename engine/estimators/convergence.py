"""The diagnostics of fits that did not converge, shared by the iteratively fitted model kinds."""

from engine.spec.results import Diagnostic


def report_unconverged_fit(step_count: int, step_name: str, hint: str) -> Diagnostic:
    """Return the `not_converged` diagnostic for a solver that stopped after `step_count` steps.

    `step_name` is the unit in the message, such as "iteration", and `hint` is appended to the message.
    """
    message = f"The solver did not converge in {step_count:,} {step_name}s. {hint}"
    return Diagnostic(code="not_converged", severity="severe", message=message)


def report_unconverged_folds(unconverged_count: int, split_count: int, hint: str) -> Diagnostic:
    """Return the warning that `unconverged_count` of `split_count` validation fits did not converge.

    `hint` is appended to the message.
    """
    message = (
        f"{unconverged_count:,} of {split_count:,} validation fits did not converge, so the validation "
        f"metrics may be inaccurate. {hint}"
    )
    return Diagnostic(code="validation_not_converged", severity="warning", message=message)
