"""Traced formulas as source code, which PyTorch runs eagerly and Triton compiles for a GPU.

Triton's kernels keep a block of kernel values in registers, so a product writes no tile to memory.
"""

import functools
import hashlib
import importlib.util
import linecache
import math
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from mercer.backends.arrays import Tensor
from mercer.backends.runtime.device import is_out_of_memory

if TYPE_CHECKING:
    import torch
    import triton

type TritonKernel = triton.JITFunction

#: Each operation as an expression for both libraries. `tl` and `extra` are bound to their modules.
_EXPRESSIONS = {
    "positive": "{}",
    "negative": "-{}",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "power": "tl.exp({1} * tl.log({0}))",
    "absolute": "tl.abs({})",
    "log1p": "extra.log1p({})",
    "tanh": "extra.tanh({})",
    "where": "tl.where({} != 0, {}, {})",
    **{name: f"tl.{name}({{}})" for name in ("sqrt", "exp", "log", "cos")},
    **{name: f"tl.{name}({{}}, {{}})" for name in ("minimum", "maximum")},
    **{
        name: f"({{0}} {symbol} {{1}}).to(({{0}}).dtype)"
        for name, symbol in zip(
            ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
            ("<", "<=", ">", ">=", "==", "!="),
            strict=True,
        )
    },
}

#: Triton's float32 `exp` takes three more instructions than `exp2`, to keep subnormal results.
_FLOAT32_EXPRESSIONS = _EXPRESSIONS | {"exp": f"tl.exp2({{}} * {1 / math.log(2)})"}

BLOCK_ROWS = 256  # of a block
BLOCK_COLUMNS = 8  # of a block; more columns would not fit in the registers
MAX_VECTORS = 16  # right-hand sides; more are faster in a matrix product
#: Each vector is a row of V, padded with zeros to a multiple of this, so that loads need no mask.
PADDING = 256

# A and B have a row for each feature. Blocks that overhang repeat the last sample, with no weight.
# A block is held transposed. Triton spreads its last axis over the threads, so each thread has
# whole rows of the tile, and the sums over columns exchange nothing between lanes.
_DIRECT_KERNEL_TEMPLATE = """
@jit
def kernel(A, B, weights, term_constants, profile_constants, V, out, m, n, d, span):
    i = tl.program_id(0).to(tl.int64) * {rows} + tl.arange(0, {rows})
    first = tl.program_id(1).to(tl.int64) * span
{start}
    for column_start in range(first, tl.minimum(first + span, n), {columns}):
        j = column_start + tl.arange(0, {columns})
        a, b = A + tl.minimum(i, m - 1), B + tl.minimum(j, n - 1)
        t = tl.zeros(({columns}, {rows}), A.dtype.element_ty)
        for k in range(d):
            t += term(
                tl.load(a)[None, :], tl.load(b)[:, None], tl.load(weights + k), term_constants
            )
            a += m
            b += n
        T = tl.zeros(({columns}, {rows}), A.dtype.element_ty) + profile(t, profile_constants)
{use}
{finish}
"""
# The fragments of a kernel that consume a block T, whose axis `axis` runs over j.
_STORE_TEMPLATES = (
    "        tl.store(out + j[:, None] * m + i[None, :], T, (j < n)[:, None] & (i < m)[None, :])",
    "        tl.store(out + i[:, None] * n + j[None, :], T, (i < m)[:, None] & (j < n)[None, :])",
)
_START_TEMPLATE = "    sum{r} = tl.zeros(({rows},), tl.float64)"
_ACCUMULATE_TEMPLATE = """\
        v = tl.load(V + {r} * tl.cdiv(n, {padding}).to(tl.int64) * {padding} + j)
        sum{r} += tl.sum(T * tl.expand_dims(v, 1 - {axis}), {axis}).to(tl.float64)"""
_FINISH_TEMPLATE = (
    "    tl.store(out + (tl.program_id(1).to(tl.int64) * m + i) * {n_vectors} + {r}, sum{r}, i < m)"
)
# Triton would compile again whenever a size is 1 or a multiple of 16, or an index is a slice.
_UNSPECIALIZED = ("m", "n", "d", "span", "rows")


def _generate_function(
    name: str,
    inputs: str,
    steps: str,
    constant_format: str,
    expressions: dict[str, str] = _EXPRESSIONS,
) -> str:
    """Return the source of a function `name` that evaluates the traced formula `steps`.

    `inputs` has one letter for each parameter. `constant_format` is the expression for a constant,
    and `expressions` has one for each operation.
    """
    lines = ["@jit", f"def {name}({', '.join(inputs)}, constants):"]
    for index, (operation, *arguments) in enumerate(map(str.split, steps.split(";"))):
        if operation == "input":
            value = inputs[int(arguments[0])]
        elif operation == "constant":
            value = constant_format.format(int(arguments[0]))
        else:
            value = expressions[operation].format(*(f"s{int(argument)}" for argument in arguments))
        lines.append(f"    s{index} = {value}")
    return "\n".join([*lines, f"    return s{index}", ""])


def _execute_source(source: str, **namespace: object) -> dict[str, Any]:
    """Execute `source` with the globals `namespace`, and return them.

    Triton reads a function's source, so it is registered where `inspect` finds it.
    """
    filename = f"<mercer {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace["__name__"] = __name__
    exec(compile(source, filename, "exec"), namespace)
    return namespace


@functools.cache
def build_eager_function(steps: str, inputs: str) -> Callable[..., Tensor]:
    """Return the formula `steps` as a PyTorch function.

    It takes one tensor for each letter of `inputs`, and then the constants.
    """
    import torch

    source = _generate_function("formula", inputs, steps, "constants[{}]")
    return _execute_source(source, tl=torch, extra=torch, jit=lambda f: f)["formula"]  # type: ignore[no-any-return]


@functools.cache
def has_triton() -> bool:
    """Return whether Triton is installed. It comes with PyTorch's CUDA builds for Linux."""
    return importlib.util.find_spec("triton") is not None


@functools.cache
def supports_triton(gpu: torch.device) -> bool:
    """Return whether Triton is installed and `gpu` has the compute capability 7 that it needs."""
    import torch

    return has_triton() and torch.cuda.get_device_capability(gpu)[0] >= 7


@functools.cache
def has_tensor_cores(gpu: torch.device) -> bool:
    """Return whether the GPU has compute capability 8. Triton's interpreter imitates one."""
    import torch

    return bool(gpu.type != "cuda" or torch.cuda.get_device_capability(gpu)[0] >= 8)


_launch_lock = threading.RLock()  # without it, each thread would compile the same variant
_is_variant_usable: dict[Hashable, bool] = {}


def launch_kernel(
    kernel: TritonKernel, grid: tuple[int, int], arguments: tuple[Tensor | int, ...], **options: int
) -> None:
    """Queue the Triton `kernel` on the current GPU, over a `grid` of programs."""
    with _launch_lock:
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


def verify_variant(variant: Hashable, compare: Callable[[], bool]) -> bool:
    """Return whether a variant of a kernel may be used, and warn once if not.

    Parameters
    ----------
    variant : hashable
        Identifies the compiled code and the GPU.
    compare : callable
        Runs the variant on a few samples, and raises if it cannot or if its values are wrong. A
        first launch builds a C stub, which needs a compiler and Python's headers. It returns False
        if the samples allow no comparison, and is then called again at the next use.
    """
    if (is_usable := _is_variant_usable.get(variant)) is not None:
        return is_usable
    with _launch_lock:
        try:
            if variant not in _is_variant_usable and compare():
                _is_variant_usable[variant] = True
        except Exception as error:
            if is_out_of_memory(error):
                raise
            _is_variant_usable[variant] = False
            warnings.warn(
                f"A Triton kernel failed its first-use check ({type(error).__name__}: "
                f"{error!s:.200}). A slower implementation gives the same answers.",
                stacklevel=1,
            )
        return _is_variant_usable.get(variant, False)


def build_kernel(
    template: str,
    profile: str,
    n_vectors: int,
    axis: int,
    fields: dict[str, object],
    term: str = "",
) -> TritonKernel:
    """Return the Triton function ``kernel`` of a source template.

    Parameters
    ----------
    template : str
        Source code, with `fields` and the fragments ``start``, ``use`` and ``finish`` to fill in.
    profile : str
        The traced steps of the profile, the scalar function that gives the kernel value.
    n_vectors : int
        The number of vectors that multiply the tile. With 0, the kernel writes the tile.
    axis : int
        The axis of a block that a product sums over.
    fields : dict
        The values of the template's other placeholders.
    term : str, optional
        The traced steps of the term that is summed over the features, if the template calls it.
    """
    import triton
    from triton.language.extra import libdevice

    fields = fields | {"n_vectors": n_vectors, "axis": axis, "padding": PADDING}
    start, use, finish = (
        "\n".join(text.format(r=r, **fields) for r in range(n_vectors))
        for text in (_START_TEMPLATE, _ACCUMULATE_TEMPLATE, _FINISH_TEMPLATE)
    )
    source = _generate_function("term", "xyw", term, "tl.load(constants + {})") if term else ""
    expressions = _FLOAT32_EXPRESSIONS if fields.get("is_split") else _EXPRESSIONS
    source += _generate_function("profile", "t", profile, "tl.load(constants + {})", expressions)
    source += template.format(
        start=start, use=use or _STORE_TEMPLATES[axis], finish=finish, **fields
    )
    jit = functools.partial(triton.jit, do_not_specialize=_UNSPECIALIZED)
    return _execute_source(source, tl=triton.language, extra=libdevice, jit=jit)["kernel"]


@functools.cache
def build_direct_kernel(term: str, profile: str, n_vectors: int) -> TritonKernel:
    """Return a Triton kernel for k(x, y) = profile(Σₖ term(xₖ, yₖ, wₖ)), one feature at a time.

    `term` and `profile` are traced steps. The kernel multiplies a block of k by `n_vectors` vectors
    or, if that is 0, writes the block.
    """
    return build_kernel(
        _DIRECT_KERNEL_TEMPLATE,
        profile,
        n_vectors,
        0,
        {"rows": BLOCK_ROWS, "columns": BLOCK_COLUMNS},
        term,
    )
