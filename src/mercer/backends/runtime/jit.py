"""Numba decorators for serial code that releases the GIL, compiled on first use and cached."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Protocol, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import base, typing
from numba.extending import intrinsic, register_jitable

from mercer.backends.runtime.fingerprint import compute_fingerprint

#: The argument of a `CFunc` that is a raw pointer to an array's data.
type Pointer = numba.types.CPointer
type Signature = typing.Signature
type CodegenContext = base.BaseContext
#: What a Numba intrinsic returns: its signature, and the function that emits its LLVM code.
type IntrinsicDefinition = tuple[Signature, Callable[..., ir.Value | None]]

# Sums may be reordered, so that they vectorize. Infinities and NaN keep their meaning.
_COMPILER_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}


class CFunc(Protocol):
    """A compiled C callback, which other compiled code calls through its `address`."""

    address: int


def jit[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` on first use, once for each dtype of its first argument, an array."""

    @functools.cache
    def get_variant(dtype: np.dtype[np.generic]) -> Callable[P, R]:
        return compile_variant(function, str(dtype))

    @functools.wraps(function)
    def dispatch(*args: Any) -> R:
        """Call the variant that is compiled for the dtype of ``args[0]``."""
        try:
            return get_variant(args[0].dtype)(*args)  # type: ignore[call-arg]
        except SystemError as error:
            # Numba runs Python code to return an array, and wraps a Ctrl-C that arrives there.
            cause: BaseException | None = error
            while isinstance(cause, SystemError):
                cause = cause.__cause__
            raise cause or error from None

    return cast("Callable[P, R]", dispatch)


def jit_inline[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` callable from compiled code, which inlines it. It may also have `jit`."""
    compiler = register_jitable(forceinline=True, no_cfunc_wrapper=True, **_COMPILER_OPTIONS)
    return cast("Callable[P, R]", compiler(inspect.unwrap(function)))


def compile_variant[**P, R](function: Callable[P, R], key: str) -> Callable[P, R]:
    """Compile a variant of `function`. `key` distinguishes it from the others in the disk cache."""
    compiler = functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True)
    return cast("Callable[P, R]", _compile_with_cache(compiler, function, key))


def compile_cfunc(function: Callable[..., None], signature: Signature, key: str) -> CFunc:
    """Compile `function` as a C callback with the given `signature`, cached under `key`."""
    compiler = functools.partial(numba.cfunc, signature)
    return cast("CFunc", _compile_with_cache(compiler, function, key))


@intrinsic  # type: ignore[untyped-decorator]
def is_flag_set(_: object, flag: numba.types.Array) -> IntrinsicDefinition:
    """In compiled code, read ``flag[0]``, a byte that another thread may write.

    The load is atomic, so the compiler cannot hoist it out of a loop.
    """

    def emit(
        context: CodegenContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        address = context.make_array(flag)(context, builder, args[0]).data
        return builder.load_atomic(address, "monotonic", 1)

    return numba.uint8(flag), emit


def _compile_with_cache(
    compiler: Callable[..., Any], function: Callable[..., object], key: str
) -> Any:
    """Apply the Numba decorator `compiler` to a copy of `function` that is named after `key`."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but Mercer's SIMD loops run only as compiled code. "
            "Unset that environment variable."
        )
    # Numba numbers the cache files of one function in order of compilation, so two processes that
    # compile different variants at once can swap them. A name for each variant prevents that.
    clone = types.FunctionType(
        function.__code__, function.__globals__, closure=function.__closure__
    )
    clone.__qualname__ = (
        f"{function.__name__}_{compute_fingerprint(key, function, _COMPILER_OPTIONS)}"
    )
    try:
        return compiler(cache=True, **_COMPILER_OPTIONS)(clone)
    except RuntimeError:  # no cache directory is writable
        return compiler(**_COMPILER_OPTIONS)(clone)
