"""A family's per-row loss gradient as a C callback, which kernels call by its address."""

import inspect
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import cfunc
from numba.extending import register_jitable

from engine.core.kernel_cache import install_locators
from engine.glm import links, losses

install_locators()

_compilation_lock = threading.Lock()


def compile_gradient(function: losses.RowFunction) -> int:
    """Return the address of a C callback that computes the per-row gradient `function`."""
    with _compilation_lock:  # a second thread would replace the cached callback while its address is in use
        return int(_compile_callback(function).address)


@cache
def _compile_callback(function: losses.RowFunction) -> Any:
    """Compile `function` to a C callback, which the cache keeps alive."""
    _register_losses_with_numba()
    return cfunc("float64(float64, float64, float64)", cache=True, error_model="numpy")(function)


@cache
def _register_losses_with_numba() -> None:
    """Make the functions of `links` and `losses` callable from compiled code, once per process."""
    register_function: Callable[[Any], Any] = register_jitable
    for module in (links, losses):
        for _, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__:
                register_function(function)
