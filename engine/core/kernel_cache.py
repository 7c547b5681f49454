"""Locators for Numba's on-disk cache: where compiled kernels are stored, and when they are stale.

Numba's own locators compare only the kernel's source file, so they miss a changed callee in another file, and
they raise an error if neither the installation nor the home directory is writable.
"""

import hashlib
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from numba.core import caching, config

_fallback_directory: Path | None = None


def set_fallback_directory(directory: Path) -> None:
    """Cache kernels in `directory` if no default directory is writable. Call before importing a kernel."""
    global _fallback_directory
    _fallback_directory = directory


@cache
def _hash_module(module_name: str) -> bytes:
    """Return a SHA-256 digest of Fitwell's version and the source of the module `module_name`.

    The digest also covers, recursively, every `engine` module from which that module imports code.
    """
    module = sys.modules[module_name]
    imported_names = {
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or module_name
        for value in vars(module).values()
    }
    digest = hashlib.sha256(_get_package_version().encode() + Path(str(module.__file__)).read_bytes())
    for imported_name in sorted(imported_names - {module_name}):
        if imported_name.startswith("engine."):
            digest.update(_hash_module(imported_name))
    return digest.digest()


@cache
def _get_package_version() -> str:
    """Return Fitwell's version. It is hashed so that an upgrade invalidates every cached kernel."""
    return version("fitwell")


class _TransitiveStamp:
    """A locator mixin whose source stamp covers a kernel's callees."""

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        """Locate the cache of `function` in `source_path`. Store its module's name for `get_source_stamp`."""
        super().__init__(function, source_path)  # type: ignore[call-arg]
        self._module_name = function.__module__

    def get_source_stamp(self) -> bytes:
        """Return the hash of the kernel's module and its imports. Numba recompiles when it changes."""
        return _hash_module(self._module_name)


class ConfiguredLocator(_TransitiveStamp, caching.UserProvidedCacheLocator):
    """Caches in NUMBA_CACHE_DIR."""


class InTreeLocator(_TransitiveStamp, caching.InTreeCacheLocator):
    """Caches in `__pycache__` beside the source."""


class HomeLocator(_TransitiveStamp, caching.UserWideCacheLocator):
    """Caches in the user's cache directory."""


class FallbackLocator(InTreeLocator):
    """Caches in the fallback directory or, in a process without one, in a private temporary directory."""

    def get_cache_path(self) -> str:
        """Return the directory of the kernel's cache files."""
        return str((_fallback_directory or Path(_create_temporary_directory().name)) / self._module_name)


@cache
def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Create this process's cache directory, which is deleted at exit."""
    return tempfile.TemporaryDirectory(prefix="fitwell-kernels-")


def install_locators() -> None:
    """Make Numba use the first of this module's locators whose directory is writable."""
    locators = (ConfiguredLocator, InTreeLocator, HomeLocator, FallbackLocator)
    config.CACHE_LOCATOR_CLASSES = ",".join(f"{__name__}.{locator.__name__}" for locator in locators)  # type: ignore[attr-defined]
