"""Invalidation of the compiled kernel cache."""

import os
import subprocess
import sys
from pathlib import Path

import engine

KERNEL_SOURCE = """
from engine.core.jit import compile_kernel
{imports}

@compile_kernel
def {name}():
    return {expression}
"""
SCRIPT = """
import sys, engine
engine.__path__.append(sys.argv[1])
from engine.caller import compute_sum
print(compute_sum(), len(compute_sum.stats.cache_hits))
"""


def test_cached_kernel_is_recompiled_after_its_callee_in_another_file_changes(tmp_path):
    def run_kernel_in_subprocess(callee_value):
        """Return the result and cache hit count of a kernel whose callee returns `callee_value`."""
        callee_source = KERNEL_SOURCE.format(imports="", name="get_value", expression=callee_value)
        (tmp_path / "callee.py").write_text(callee_source)
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "-c", SCRIPT, tmp_path]
        return subprocess.check_output(command, cwd=Path(engine.__file__).parents[1], env=environment).split()

    imports = "from engine.callee import get_value"
    (tmp_path / "caller.py").write_text(
        KERNEL_SOURCE.format(imports=imports, name="compute_sum", expression="get_value() + 1")
    )
    assert [run_kernel_in_subprocess(value) for value in (1, 1, 5)] == [
        [b"2", b"0"],
        [b"2", b"1"],
        [b"6", b"0"],
    ]
