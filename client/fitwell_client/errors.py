"""The client's exceptions."""


class FitwellError(Exception):
    """A failed request: its HTTP `status`, its stable `code`, and a `detail` that names the cause."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(status, code, detail)
        self.status, self.code, self.detail = status, code, detail

    def __str__(self) -> str:
        return f"{self.detail} [{self.code}]"


class JobError(FitwellError):
    """The job `job_id` failed, or was cancelled. In that case `code` is `cancelled`."""

    def __init__(self, status: int, code: str, detail: str, job_id: str) -> None:
        super().__init__(status, code, detail)
        self.args, self.job_id = (status, code, detail, job_id), job_id
