"""Execution of the manual's `bash` blocks. Blocks marked `sh`, such as `make run`, are not executed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.programs import require_program
from tests.support.server import ROOT, build_environment


def extract_code_blocks(page, language):
    """Return the contents of the fenced `language` blocks in the Markdown file `page`."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page, port, working_directory, **variables):
    """Run `page`'s bash blocks in `working_directory` against `port`, and return each block's stdout.

    Any failed command or HTTP error fails the test. A block inherits the `export` lines of earlier blocks.
    `variables` are added to the environment.
    """
    require_program("curl")
    (working_directory / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    preamble = 'set -euo pipefail; curl() { command curl -sS --fail-with-body --noproxy "*" "$@"; }\n'
    outputs = []
    for block in extract_code_blocks(page, "bash"):
        script = preamble + block.replace("localhost:8000", f"localhost:{port}")
        process = subprocess.run(
            ["bash", "-c", script],
            cwd=working_directory,
            env=build_environment(PATH=path, **variables),
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, f"{block}\n{process.stdout[-2000:]}\n{process.stderr}"
        outputs.append(process.stdout)
        preamble += "".join(re.findall(r"^export .*\n", block, re.MULTILINE))
    return outputs


def parse_json_documents(text):
    """Parse the concatenated JSON documents in `text` into a list."""
    documents, text = [], text.strip()
    while text:
        document, end_offset = json.JSONDecoder().raw_decode(text)
        documents.append(document)
        text = text[end_offset:].lstrip()
    return documents
