"""A temporary S3 server (SeaweedFS) on loopback."""

import json
import os
import subprocess
from contextlib import suppress

import httpx
from obstore.store import S3Store

from tests.support.programs import allocate_port, require_program, wait_until

_KEY, _SECRET = "test-key", "test-secret"


class Bucket:
    """A running S3 server with one bucket. `variables` contains the environment variables for its clients."""

    url = "s3://tables/fitwell"

    def __init__(self, directory):
        """Start the server in `directory`, and wait until its bucket accepts writes."""
        program = require_program("weed")
        directory.mkdir(parents=True, exist_ok=True)
        credentials = [{"accessKey": _KEY, "secretKey": _SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        servers = ("master", "volume", "filer", "s3")
        ports = {f"{server}.port{kind}": allocate_port() for server in servers for kind in ("", ".grpc")}
        options = ports | {
            "dir": directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 40,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": directory / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        command = [program, "server", *(f"-{name}={value}" for name, value in options.items())]
        # One volume suffices, where the default creates seven.
        env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (directory / "log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log)
        self._filer = f"http://127.0.0.1:{ports['filer.port']}"
        # Explicit credentials stop clients from searching other credential sources.
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_REGION": "us-east-1",
        }
        try:
            wait_until(self._try_create_bucket)
            # The first write creates the volume. SeaweedFS 4.18 then refuses writes until 15 seconds after
            # its start, which can exceed an S3 client's retry timeout.
            httpx.put(f"{self._filer}/buckets/tables/first", content=b"1", trust_env=False).raise_for_status()
            assign_url = f"http://127.0.0.1:{ports['master.port']}/dir/assign?collection=tables"
            wait_until(lambda: httpx.get(assign_url, trust_env=False).is_success)
        except BaseException:
            self.stop()
            raise

    def list_keys(self):
        """Return the keys of all objects under the bucket's prefix `self.url`."""
        config = {name: value for name, value in self.variables.items() if name != "AWS_ALLOW_HTTP"}
        store = S3Store.from_url(self.url, config=config, client_options={"allow_http": True})
        return [object_metadata["path"] for object_metadata in store.list().collect()]

    def stop(self):
        """Kill the server process."""
        self._process.kill()
        self._process.wait()

    def _try_create_bucket(self):
        """Attempt to create the bucket. Return whether that succeeded, or None if the server is not ready."""
        assert self._process.poll() is None
        with suppress(httpx.TransportError):
            httpx.get(self.variables["AWS_ENDPOINT_URL"], trust_env=False)
            return httpx.post(f"{self._filer}/buckets/tables/", trust_env=False).is_success
