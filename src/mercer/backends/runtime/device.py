"""The device for a call's arithmetic: NumPy and Numba by default, or a PyTorch device.

Matrix products on a device are always float64, which neither TF32 nor autocast may lower. Float32
is used only for kernel values, in code whose rounding error is bounded.
"""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from mercer.backends.arrays import Array, ArrayOrTensor, Index, Tensor, as_slice

if TYPE_CHECKING:
    import torch

type _DType = type | np.dtype[np.generic]

_DEVICE_NAME_PATTERN = re.compile(r"cpu|cuda(:\d+)?|torch:cpu")
_TASK_SCALE = 200  # approximate speed of a GPU over one CPU core, by which its tasks are larger
_MAX_COPIED_RUN = 256  # consecutive indices; more are faster to generate on the device
_MAX_GPU_TILE_ENTRIES = 2**25
_FREE_BYTES_PER_TILE_ENTRY = 2000  # leaves memory for several tiles in each thread
_CPU_TILE_ENTRIES = 2**18


@functools.cache
def _get_torch_dtype(dtype: _DType) -> torch.dtype:
    return getattr(sys.modules["torch"], np.dtype(dtype).name)


class Device:
    """A PyTorch device: a GPU or, with the name "torch:cpu", the same code path on the CPU.

    Attributes
    ----------
    name : str
        "cuda", "cuda:N" or "torch:cpu".
    torch : module
        PyTorch, which is imported only when a device is used.
    torch_device : torch.device
    task_scale : int
        The factor by which a task may be larger than on one CPU core.

    Raises
    ------
    ValueError
        If PyTorch or the GPU is missing.
    """

    def __init__(self, name: str) -> None:
        try:
            import torch
        except ImportError:
            raise ValueError(
                f"device={name!r} needs PyTorch: Mercer's extra 'gpu', or pip install torch."
            ) from None
        self.name = name
        self.torch = torch
        self.torch_device = torch.device(name.removeprefix("torch:"))
        self.is_gpu = self.torch_device.type == "cuda"
        if self.is_gpu:
            self.torch_device = torch.device("cuda", self._resolve_gpu_index())
        self.task_scale = _TASK_SCALE if self.is_gpu else 1

    def _resolve_gpu_index(self) -> int:
        """Return the GPU's index. PyTorch's default for "cuda" differs from thread to thread."""
        cuda = self.torch.cuda
        index = self.torch_device.index
        try:
            # This starts CUDA. Until then `device_count` asks NVML, which also counts GPUs that
            # an old driver or a forked child cannot use.
            current_index = cuda.current_device()
            index = _pinned_gpu_index.get(current_index) if index is None else index
            if index < (count := cuda.device_count()):
                return int(index)
            cause = f"it sees {count} GPUs"
        except (AssertionError, RuntimeError) as error:
            cause = str(error)
        raise ValueError(
            f"device={self.name!r}, but PyTorch {self.torch.__version__} cannot use that GPU "
            f"({cause}). It needs NVIDIA's driver and a CUDA build of torch; or use device='cpu'."
        )

    def to_tensor(self, A: ArrayLike | Tensor, dtype: _DType = np.float64) -> Tensor:
        """Return the array or tensor `A` as a tensor of `dtype` on this device.

        The result may share memory with `A`, so it must not be modified.
        """
        tensor: Tensor = A
        if not is_tensor(A):
            array = np.asarray(A)
            array = array.copy() if min(array.strides, default=0) < 0 else array
            make_tensor = self.torch.as_tensor if array.flags.writeable else self.torch.tensor
            tensor = make_tensor(array, device=self.torch_device)
        return tensor.to(self.torch_device).to(_get_torch_dtype(dtype))

    def to_index_tensors(self, rows: Index, cols: Index) -> tuple[Tensor, Tensor]:
        """Return `rows` and `cols` as tensors. A long range is generated, not copied."""

        def put_index(index: Index) -> Tensor:
            if is_tensor(index):
                return index
            if len(index) > _MAX_COPIED_RUN and isinstance(run := as_slice(index), slice):
                return self.torch.arange(run.start, run.stop, device=self.torch_device)
            return self.to_tensor(index, np.int64).contiguous()

        row_index = put_index(rows)
        return row_index, row_index if cols is rows else put_index(cols)

    def empty(self, shape: tuple[int, ...], dtype: _DType = np.float64) -> Tensor:
        """Return an uninitialized tensor."""
        return self.torch.empty(shape, dtype=_get_torch_dtype(dtype), device=self.torch_device)

    def allocate_host_buffer(self, size: int, dtype: _DType) -> Array:
        """Return a page-locked array, which a GPU fills several times faster than any other.

        A forked process does not inherit such memory, so no result may keep it.
        """
        buffer = self.torch.empty(
            size, dtype=_get_torch_dtype(dtype), device="cpu", pin_memory=self.is_gpu
        )
        return to_numpy(buffer)

    def synchronize(self) -> None:
        """Wait for the queued work."""
        if self.is_gpu:
            self.torch.cuda.current_stream(self.torch_device).synchronize()

    def split_into_strips(self, n_rows: int, n_columns: int) -> list[slice]:
        """Split `n_rows` rows of `n_columns` into slices of about `max_tile_entries` entries."""
        step = max(1, self.max_tile_entries // max(n_columns, 1))
        return [slice(i, i + step) for i in range(0, max(n_rows, 1), step)]

    def zeros(self, shape: tuple[int, ...], dtype: _DType = np.float64) -> Tensor:
        """Return a tensor of zeros."""
        return self.torch.zeros(shape, dtype=_get_torch_dtype(dtype), device=self.torch_device)

    def get_free_memory(self) -> float:
        """Return the free bytes on the GPU, including those in PyTorch's allocator cache."""
        if not self.is_gpu:
            return float("inf")
        cuda = self.torch.cuda
        cached = cuda.memory_reserved(self.torch_device) - cuda.memory_allocated(self.torch_device)
        return float(cuda.mem_get_info(self.torch_device)[0] + cached)

    @functools.cached_property
    def max_tile_entries(self) -> int:
        """The maximum number of entries of a kernel block that is stored in the device's memory."""
        if not self.is_gpu:
            return _CPU_TILE_ENTRIES
        return int(min(_MAX_GPU_TILE_ENTRIES, self.get_free_memory() / _FREE_BYTES_PER_TILE_ENTRY))


_current_device = ContextVar[Device | None]("device", default=None)
get_current_device = _current_device.get
_pinned_gpu_index = ContextVar[int]("gpu")


def pin_current_gpu() -> None:
    """Bind "cuda" to the calling thread's current GPU, in this context and its copies."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    if (
        _pinned_gpu_index.get(None) is None
        and hasattr(cuda, "is_initialized")
        and cuda.is_initialized()
    ):
        _pinned_gpu_index.set(cuda.current_device())


def resolve_device_name(name: str) -> str:
    """Return `name` if this machine has that device, and otherwise "cpu"."""
    try:
        return name if name == "cpu" else Device(name).name
    except ValueError:
        return "cpu"


@contextmanager
def use_device(name: str) -> Iterator[None]:
    """Make `name` the current device, in this thread and in the workers that run its tasks."""
    if not isinstance(name, str) or not _DEVICE_NAME_PATTERN.fullmatch(name):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'torch:cpu', not {name!r}.")
    device = None if name == "cpu" else Device(name)
    token = _current_device.set(device)
    try:
        yield
    except RuntimeError as error:
        if device and is_out_of_memory(error):
            raise MemoryError(
                f"The GPU is out of memory (device={name!r}). Lower cache_size or n_components, "
                f"free the GPU of other work, or use device='cpu'. PyTorch reports: {error!s:.200}"
            ) from None
        raise
    finally:
        _current_device.reset(token)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether PyTorch, Triton, CUDA or one of its libraries failed to allocate memory."""
    is_reported = re.search(r"out of memory|_ALLOC_FAILED", str(error)) is not None
    return is_reported or type(error).__name__ == "OutOfMemoryError"


def get_task_scale() -> int:
    """Return the approximate speedup of the current device over one CPU core, or 1 if none."""
    return device.task_scale if (device := get_current_device()) else 1


def is_tensor(A: object) -> bool:
    """Return whether `A` is a PyTorch tensor, without importing PyTorch."""
    return type(A).__name__ == "Tensor"


def to_device(A: ArrayLike | Tensor) -> Tensor:
    """Return `A` as a float64 tensor on the current device, or unchanged if there is none."""
    return device.to_tensor(A) if (device := get_current_device()) else A


def to_numpy(A: Tensor) -> Array:
    """Return the tensor `A` as a NumPy array. Anything else is returned unchanged."""
    return A.cpu().numpy() if is_tensor(A) else A  # type: ignore[no-any-return]


def copy_to_host(A: Tensor, out: Array) -> None:
    """Write a tensor to the array `out`, directly if the layout and the dtype allow."""
    if out.flags.c_contiguous and out.itemsize == A.element_size():
        sys.modules["torch"].from_numpy(out).copy_(A)
    else:
        out[...] = to_numpy(A)


def get_namespace(A: ArrayOrTensor) -> ModuleType:
    """Return the module whose functions take A: torch for a tensor, and otherwise numpy."""
    return sys.modules["torch"] if is_tensor(A) else np


def move_like(A: ArrayLike | Tensor, other: ArrayOrTensor) -> Tensor:
    """Return `A` as a tensor on the device of `other`, or as an array if `other` is one.

    The dtype of `A` is kept.
    """
    if not is_tensor(other):
        return to_numpy(A)
    return get_namespace(other).as_tensor(A if is_tensor(A) else np.array(A), device=other.device)


def make_range(size: int, other: ArrayOrTensor) -> Tensor:
    """Return the indices 0 … size − 1, as a tensor on the device of `other` if that is a tensor."""
    return get_namespace(other).arange(size, device=other.device if is_tensor(other) else None)


class MirroredArray:
    """A constant array with a copy on the device, which is made at its first use."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._tensor: Tensor | None = None

    def get_like(self, other: ArrayOrTensor) -> Tensor:
        """Return the stored array, as a tensor on the device if `other` is a tensor."""
        if not is_tensor(other):
            return self._array
        if self._tensor is None:
            self._tensor = move_like(self._array, other)
        return self._tensor

    def take(self, index: ArrayOrTensor) -> Tensor:
        """Return the entries at `index`, as a tensor if `index` is one."""
        return self.get_like(index)[index]


def allocate_on_device(shape: tuple[int, ...], dtype: _DType = np.float64) -> Tensor:
    """Allocate an output: a float64 tensor on the current device, or else an array of `dtype`."""
    return device.zeros(shape) if (device := get_current_device()) else np.empty(shape, dtype)
