"""The client's key selection, retries and errors."""

import json
import pickle
import re
import socket
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest

from fitwell_client import Client, FitwellError, JobError
from tests.support.api import RENTALS, make_unique_name
from tests.support.programs import allocate_port
from tests.support.serving import build_linear_model_file


@pytest.fixture(autouse=True)
def _clear_key_variable(monkeypatch):
    """Remove FITWELL_KEY from the environment."""
    monkeypatch.delenv("FITWELL_KEY", raising=False)


@pytest.mark.parametrize(
    ("host", "key", "expected_authorization"),
    [
        ("localhost", None, "Bearer fw_local"),
        ("127.0.0.2", None, "Bearer fw_local"),
        ("[::1]", None, "Bearer fw_local"),
        ("localhost", "fw_explicit", "Bearer fw_explicit"),
        ("example.invalid", "fw_explicit", "Bearer fw_explicit"),
        ("example.invalid", None, None),
        ("localhost.example.invalid", None, None),
        ("localhost@example.invalid", None, "Basic bG9jYWxob3N0Og=="),
    ],
)
def test_client_sends_local_key_only_to_loopback_and_follows_no_redirect(
    host, key, expected_authorization, tmp_path, monkeypatch
):
    sent_authorizations = []

    def record_header_and_return_redirect(transport, request):
        """Record the request's `Authorization` header, and return a redirect."""
        sent_authorizations.append(request.headers.get("Authorization"))
        return httpx.Response(307, headers={"Location": "http://other.invalid/"})

    # The mock opens no connection.
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", record_header_and_return_redirect)
    (tmp_path / "local.key").write_text("fw_local\n")
    with pytest.raises(FitwellError, match="status 307"):
        next(Client(f"http://{host}:8000", key, data_dir=tmp_path).iter_datasets())
    assert sent_authorizations == [expected_authorization]


def test_client_with_loopback_url_ignores_proxy_variables(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{allocate_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert list(Client(server.url, data_dir=server.data_dir).iter_datasets(name="absent")) == []


def test_client_key_environment_variable_overrides_local_key_file(server, monkeypatch):
    monkeypatch.setenv("FITWELL_KEY", "fw_unknown")
    with pytest.raises(FitwellError) as error_info:
        Client(server.url, data_dir=server.data_dir).get_dataset("absent")
    assert error_info.value.status == 401


@contextmanager
def open_lossy_client(server, request_pattern):
    """Yield a client whose requests pass through a TCP proxy to `server`.

    The proxy drops the first 2xx response after a request that matches the regex `request_pattern`.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    request_matched_event, response_dropped_event = threading.Event(), threading.Event()

    def relay_bytes(source, destination):
        """Copy from the socket `source` to `destination`, until either closes or a response is dropped.

        The first 2xx response after a request that matches `request_pattern` is dropped.
        """
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                if re.match(request_pattern, chunk):
                    request_matched_event.set()
                elif (
                    chunk.startswith(b"HTTP/1.1 2")
                    and request_matched_event.is_set()
                    and not response_dropped_event.is_set()
                ):
                    response_dropped_event.set()
                    break
                destination.sendall(chunk)
            destination.shutdown(socket.SHUT_RDWR)

    def accept_connections():
        """Relay each connection between `listener` and `server` in threads, until `listener` shuts down."""
        with suppress(OSError):
            while True:
                sockets = listener.accept()[0], socket.create_connection(("127.0.0.1", server.port))
                for socket_pair in (sockets, sockets[::-1]):
                    threading.Thread(target=relay_bytes, args=socket_pair, daemon=True).start()

    threading.Thread(target=accept_connections, daemon=True).start()
    with listener, Client(f"http://127.0.0.1:{listener.getsockname()[1]}", server.key) as fitwell_client:
        yield fitwell_client
        listener.shutdown(socket.SHUT_RDWR)
    assert response_dropped_event.is_set()


def test_upload_with_lost_response_is_retried_and_creates_one_dataset(server):
    name = make_unique_name()
    with open_lossy_client(server, rb"POST") as fitwell_client:
        dataset = fitwell_client.upload(RENTALS, name)
        assert [stored_dataset.id for stored_dataset in fitwell_client.iter_datasets(name=name)] == [
            dataset.id
        ]


def test_delete_with_lost_response_succeeds_and_second_delete_returns_404(server):
    with open_lossy_client(server, rb"DELETE") as fitwell_client:
        dataset = fitwell_client.upload(RENTALS)
        dataset.delete()
        with pytest.raises(FitwellError) as error_info:
            dataset.delete()
    assert error_info.value.status == 404


def test_evaluate_with_lost_response_stores_one_evaluation(server):
    with open_lossy_client(server, rb"POST \S+/evaluate") as fitwell_client:
        model = fitwell_client.train(RENTALS, target="count", features=["temp"])
        evaluation = model.evaluate(model.dataset_id)
        assert [stored_evaluation["id"] for stored_evaluation in model.iter_evaluations()] == [
            evaluation["id"]
        ]


def test_roll_back_alias_with_lost_response_returns_previous_version(server, tmp_path):
    name, model_path = make_unique_name(), tmp_path / "model.json"
    model_path.write_text(json.dumps(build_linear_model_file(0)))
    with open_lossy_client(server, rb"POST \S+/rollback") as fitwell_client:
        for _ in range(3):
            fitwell_client.import_model(model_path, name).set_alias()
        assert fitwell_client.roll_back_alias(name).version == fitwell_client.get_model(name).version == 2


@pytest.mark.parametrize(
    "error", [FitwellError(404, "code", "Detail."), JobError(422, "code", "Detail.", "job_1")]
)
def test_error_after_pickling_has_same_fields(error):
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)
