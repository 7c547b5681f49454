"""Test that executes each example of /docs in display order on a new server."""

import json

import pytest

# These need a tree, an alias with history, or a resource to change. Routes with a job id are skipped too.
OPERATIONS_WITHOUT_EXAMPLES = {
    "append_dataset_rows",
    "delete_dataset",
    "delete_model",
    "get_model_tree",
    "mark_dataset_segment",
    "roll_back_alias",
}


def get_examples(element):
    """Return the examples of an OpenAPI parameter or body `element`. /docs prefills the first."""
    return (
        [element["example"]]
        if "example" in element
        else [example["value"] for example in element.get("examples", {}).values()]
    )


def generate_example_bodies(operation, document):
    """Yield (headers, body) for each example of `operation`, or one empty pair if it has no body."""
    content = operation.get("requestBody", {}).get("content", {})
    for index, (media_type, body) in enumerate(content.items()):
        schema = document["components"]["schemas"].get(body["schema"].get("$ref", "").split("/")[-1], {})
        examples = get_examples(body) or schema.get("examples", [])
        assert examples or index, f"{operation['operationId']} has no example of its body"
        for example in examples:
            yield {"Content-Type": media_type}, example if isinstance(example, str) else json.dumps(example)
    if not content:
        yield {}, None


@pytest.mark.slow
def test_openapi_examples_in_display_order_all_succeed(start_server):
    client = start_server().root
    document, skipped_operations = client.get("/openapi.json").json(), set()
    calls = [(path, *call) for path, calls in document["paths"].items() for call in calls.items()]
    sections = list(dict.fromkeys(operation["tags"][0] for *_, operation in calls))
    for path, method, operation in sorted(calls, key=lambda call: sections.index(call[2]["tags"][0])):
        arguments = {"path": {}, "query": {}, "header": {}}
        for parameter in operation.get("parameters", []):
            if examples := get_examples(parameter):
                arguments[parameter["in"]][parameter["name"]] = examples[0]
        if len(arguments["path"]) < path.count("{"):
            skipped_operations |= set() if "{job_id}" in path else {operation["operationId"]}
            continue
        for headers, body in generate_example_bodies(operation, document):
            url, headers = path.format(**arguments["path"]), headers | arguments["header"]
            response = client.request(method, url, params=arguments["query"], headers=headers, content=body)
            assert response.status_code in (200, 201, 204), (method, url, response.text)
            if path.startswith("/api/v1/jobs/"):
                assert response.json()["status"] == "succeeded", (body, response.text)
    assert skipped_operations == OPERATIONS_WITHOUT_EXAMPLES
