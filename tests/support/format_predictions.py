"""The spec fields of an unpenalized fit, and a CSV prediction request, for the tests of value formats."""

EXACT_FIT = {"model": {"penalty": "none"}, "validation": {"kind": "none"}}


def post_csv(client, model, body, **options):
    """POST the CSV `body` to the predict route of `model` with the query `options`. Return the response."""
    return client.post(
        f"/models/{model}/predict", content=body, params=options, headers={"Content-Type": "text/csv"}
    )
