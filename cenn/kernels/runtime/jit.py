"""Compilation and caching of kernels. No other module calls Numba's CPU decorators.

Numba's own cache returns stale code when a callee changes, misses on closures, and can confuse
signatures that two processes save concurrently. Here each specialisation has its own file and
symbol name, derived from a hash of all its sources.
"""

import hashlib
import inspect
import logging
import os
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Protocol, overload

import numba
from numba.core import serialize, types
from numba.core.base import BaseContext
from numba.core.caching import CompileResultCacheImpl, FunctionCache, _CacheLocator
from numba.core.codegen import Codegen
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys
from numba.core.typing import Signature

_KERNEL_IMPORT_PATTERN = re.compile(
    r"^from (cenn\.kernels[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE
)


class Kernel[R](Protocol):
    """A compiled function. Numba specialises it for the argument types of each call."""

    def __call__(self, *arguments: object, **keywords: object) -> R: ...


class KernelDecorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> Kernel[R]: ...


@overload
def kernel[**P, R](function: Callable[P, R], /, **options: object) -> Kernel[R]: ...
@overload
def kernel(**options: object) -> KernelDecorator: ...
def kernel(function: Callable | None = None, /, **options: object) -> Callable:
    """Compile `function` on first use, to run without the GIL, and cache the code on disk.

    A factory may return closures over other kernels and over values with a stable `repr`.
    Decorate such a factory with `functools.cache`. `options`, such as `fastmath={"reassoc"}`, are
    passed to `numba.njit`.
    """
    if function is None:
        return partial(kernel, **options)
    function.__qualname__ = f"{function.__name__}_{_hash_text(_make_cache_key(function))}"
    defaults = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = numba.njit(function, **defaults | options)
    with suppress(RuntimeError):  # Without a writable cache directory, each process compiles.
        dispatcher._cache = _KernelCache(function)
    return dispatcher


def inner_kernel[**P, R](function: Callable[P, R]) -> Kernel[R]:
    """Compile `function` for calls from other kernels only, which shortens compilation.

    `function` must not allocate.
    """
    return kernel(function, _nrt=False, no_cpython_wrapper=True)


def compile_c_function[**P](function: Callable[P, None], *argument_types: types.Type) -> int:
    """Compile `function` for `argument_types` as a void C function, and return its address."""
    dispatcher: Dispatcher = kernel(
        function, no_cfunc_wrapper=False, no_cpython_wrapper=True, _nrt=False
    )
    dispatcher.compile(argument_types)
    compiled = dispatcher.overloads[argument_types]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


def cache_on_disk(build: Callable[[], bytes], *key_parts: object) -> bytes:
    """Return `build()`, cached with the kernels under a hash of its source and `key_parts`."""
    name = _hash_text(
        str([_hash_module_source(build.__module__), *map(_make_cache_key, key_parts)])
    )
    try:
        disk_cache = _KernelCache(build)
    except RuntimeError:
        return build()
    if (data := disk_cache.read(f"{name}.nbc")) is None:
        disk_cache.write(f"{name}.nbc", data := build())
    return data


def _ensure_cache_path(locator: _CacheLocator) -> None:
    """Create the cache directory of `locator`, and raise `OSError` if it is not writable.

    Numba's own check uses `tempfile`, which on Windows retries indefinitely if access is denied.
    """
    probe = Path(locator.get_cache_path(), f"{os.urandom(8).hex()}.tmp")
    probe.parent.mkdir(parents=True, exist_ok=True)
    probe.touch()
    probe.unlink()


class _CacheImpl(CompileResultCacheImpl):
    _locator_classes = tuple(
        type(locator.__name__, (locator,), {"ensure_cache_path": _ensure_cache_path})
        for locator in CompileResultCacheImpl._locator_classes
    )


class _KernelCache(FunctionCache):
    """Numba's cache with one file per signature and processor, and no shared index to race on."""

    _impl_class = _CacheImpl

    def _make_file_name(
        self, signature: Signature | tuple[types.Type, ...], codegen: Codegen
    ) -> str:
        arguments = tuple(getattr(signature, "args", signature))
        key = _hash_text(str((arguments, codegen.magic_tuple(), numba.__version__)))
        return f"{self._impl.filename_base}.{key}.nbc"

    def load_overload(
        self, signature: Signature | tuple[types.Type, ...], context: BaseContext
    ) -> CompileResult | None:
        if (data := self.read(self._make_file_name(signature, context.codegen()))) is None:
            logging.getLogger(__name__).info("compiling %s", self._py_func.__name__)
            return None
        # Loading needs only the runtime, whereas Numba's method imports the entire compiler.
        rtsys.initialize(context)
        return self._impl.rebuild(context, serialize.loads(data))

    def save_overload(
        self, signature: Signature | tuple[types.Type, ...], compiled: CompileResult
    ) -> None:
        if self._impl.check_cachable(compiled):
            name = self._make_file_name(signature, compiled.codegen)
            self.write(name, serialize.dumps(self._impl.reduce(compiled)))

    def read(self, name: str) -> bytes | None:
        """Return the contents of the cache file `name`, or None if it is missing or corrupt.

        The checksum is needed because corrupt machine code loads without error and then crashes.
        """
        try:
            stored = Path(self.cache_path, name).read_bytes()
        except OSError:
            return None
        return stored[4:] if stored[:4] == _compute_checksum(stored[4:]) else None

    def write(self, name: str, data: bytes) -> None:
        path = str(Path(self.cache_path, name))
        # A failed write, as on a full disk, only causes recompilation in the next process.
        with suppress(OSError), self._cache_file._open_for_write(path) as file:
            file.write(_compute_checksum(data) + data)


def _compute_checksum(data: bytes) -> bytes:
    return zlib.crc32(data, len(data)).to_bytes(4)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _make_cache_key(value: object) -> str:
    """Return a string that changes whenever the code compiled from `value` would change."""
    if callable(value):
        value = inspect.unwrap(value)
    if not inspect.isfunction(value):
        return repr(value)
    captured = [_make_cache_key(cell.cell_contents) for cell in value.__closure__ or ()]
    source = _hash_module_source(value.__module__)
    return f"{value.__name__}:{value.__code__.co_firstlineno}:{source}:{captured}"


@cache
def _hash_module_source(module: str) -> str:
    """Hash the source of `module` and, recursively, of the kernel modules that it imports."""
    source = Path(inspect.getfile(sys.modules[module])).read_text(encoding="utf-8")
    imported = []
    for package, names in _KERNEL_IMPORT_PATTERN.findall(source):
        imported += [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
    dependencies = [name for name in imported if name in sys.modules and name != module]
    return _hash_text(source + "".join(map(_hash_module_source, dependencies)))
