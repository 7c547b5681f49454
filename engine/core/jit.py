"""Numba decorators and pointer intrinsics shared by the compiled kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast, overload

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import carray
from numpy.typing import NDArray

from engine.core.kernel_cache import install_locators

install_locators()


class _KernelDecorator(Protocol):
    """The type of `njit`, which takes either the function or its options, and preserves the signature."""

    @overload
    def __call__[Function: Callable[..., Any]](self, function: Function, /) -> Function:
        """Compile `function` with the default options."""

    @overload
    def __call__[Function: Callable[..., Any]](
        self, *signatures: Any, **options: Any
    ) -> Callable[[Function], Function]:
        """Return a decorator that compiles a function for `signatures` with `options`."""


# The base of every kernel decorator: cached on disk, and running without the GIL. No kernel is passed as a
# function value, so none needs a C wrapper, which takes time to compile.
cached_njit = cast(_KernelDecorator, partial(njit, cache=True, nogil=True, no_cfunc_wrapper=True))

# Allow reassociation and fused multiply-add, so that sums vectorise. NaN and infinity are preserved.
_FAST_MATH = {"reassoc", "contract", "nsz"}


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` with Numba: cached on disk, without the GIL, and with `_FAST_MATH`."""
    return cached_njit(error_model="numpy", fastmath=_FAST_MATH)(function)


def compile_no_refcount_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as `compile_kernel` does, but without Numba's reference counting.

    Array slicing is then cheaper, but `function` must not allocate arrays.
    """
    options: dict[str, Any] = {"error_model": "numpy", "fastmath": _FAST_MATH, "_nrt": False}
    return cached_njit(**options)(function)


def compile_ordered_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as `compile_kernel` does, but without reordering floating-point operations.

    Use it where the order affects the precision, as when a value is centred before it is multiplied.
    """
    return cached_njit(error_model="numpy", fastmath={"contract"})(function)


def _lower_as_pointer(_context: Any, address: Any) -> Any:
    """Define the intrinsic that casts an integer `address` to a void pointer, for `numba.carray`."""

    def generate_code(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        """Emit the LLVM instruction that casts the integer `arguments[0]` to a void pointer."""
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(address), generate_code


def _lower_prefetch(_context: Any, address: Any) -> Any:
    """Define the intrinsic that prefetches the cache line at `address`. An invalid address is harmless."""

    def generate_code(target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        """Emit an LLVM call of `llvm.prefetch` for a read of the address `arguments[0]`."""
        int32_type = ir.IntType(32)
        function_type = ir.FunctionType(
            ir.VoidType(), [cgutils.voidptr_t, int32_type, int32_type, int32_type]
        )
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # Arguments after the address: read access (0), moderate locality (2), data cache (1).
        builder.call(
            function,
            [builder.inttoptr(arguments[0], cgutils.voidptr_t), int32_type(0), int32_type(2), int32_type(1)],
        )
        return target.get_dummy_value()

    return types.void(address), generate_code


def _lower_call_address(
    _context: Any, address: Any, argument0_type: Any, argument1_type: Any, argument2_type: Any
) -> Any:
    """Define the intrinsic that calls the C function `double(double, double, double)` at `address`.

    Numba can cache a kernel that takes an address, but not one that takes a function.
    """

    def generate_code(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        """Emit an LLVM call of the function at `arguments[0]`, passing the three doubles `arguments[1:]`."""
        function_type = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()] * 3)
        return builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), arguments[1:])

    return types.float64(address, types.float64, types.float64, types.float64), generate_code


call_address = cast(Callable[[int, float, float, float], float], intrinsic(_lower_call_address))
as_pointer = cast(Callable[[Any], Any], intrinsic(_lower_as_pointer))
prefetch = cast(Callable[[Any], None], intrinsic(_lower_prefetch))


def _get_checked_address(array: NDArray[Any], row_count: int) -> int:
    """Return the data address of `array`. Raise `ValueError` unless it has `row_count` elements."""
    if len(array) != row_count:
        raise ValueError("the length of a term array must equal the design matrix's `row_count`")
    return array.ctypes.data


# The signatures reject other dtypes and strides, which the kernels would misread.
get_floats_address, get_codes_address = (
    njit(types.intp(types.Array(dtype, 1, "C", readonly=True), types.intp), cache=True)(_get_checked_address)
    for dtype in (types.float64, types.int32)
)


@compile_kernel
def view_floats(address: int, row_count: int) -> Any:
    """Return a float64 view of `row_count` elements at `address`."""
    return carray(as_pointer(address), row_count, np.float64)


@compile_kernel
def view_codes(address: int, row_count: int) -> Any:
    """Return an int32 view of `row_count` elements at `address`."""
    return carray(as_pointer(address), row_count, np.int32)
