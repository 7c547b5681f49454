"""An nginx process on loopback, optionally with TLS."""

import re
import subprocess
from contextlib import contextmanager

from tests.support.programs import is_listening, require_program, wait_until
from tests.support.server import ROOT

_CONFIG = """
daemon off; master_process off; pid {directory}/pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path {directory}; proxy_temp_path {directory};
    fastcgi_temp_path {directory}; uwsgi_temp_path {directory}; scgi_temp_path {directory};
    server {{ listen 127.0.0.1:{port} {tls_options}; {location} }}
}}
"""


def read_documented_location(upstream_port):
    """Return the manual's `location` block for the prefix /fitwell, proxying to `upstream_port`."""
    (location,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL)
    return location.replace("127.0.0.1:8000", f"127.0.0.1:{upstream_port}")


def _create_certificate(directory):
    """Write a self-signed certificate and its key to `directory`, and return the nginx options for them."""
    certificate_path, key_path = directory / "certificate.pem", directory / "key.pem"
    options = [
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=127.0.0.1",
    ]
    command = [require_program("openssl"), *options, "-out", certificate_path, "-keyout", key_path]
    subprocess.run(command, check=True, capture_output=True)
    return f"ssl; ssl_certificate {certificate_path}; ssl_certificate_key {key_path}"


@contextmanager
def run_nginx(directory, port, location, has_tls=False):
    """Run nginx on the loopback `port` for the duration of the `with` block, with TLS if `has_tls`.

    `location` is the text of its `location` blocks, and its files are written to `directory`.
    """
    program, config_path = require_program("nginx", "/usr/sbin"), directory / "nginx.conf"
    tls_options = _create_certificate(directory) if has_tls else ""
    config_path.write_text(
        _CONFIG.format(directory=directory, port=port, location=location, tls_options=tls_options)
    )
    with subprocess.Popen([program, "-e", "stderr", "-c", config_path]) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield
        finally:
            process.terminate()
