"""JIT compilation of the renderer's per-pixel loops.

Numba compiles a function once per combination of argument types, and treats each integer literal
as a separate type. Callers therefore pass consistent types.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numba

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_OPTIONS: dict[str, Any] = {
    "cache": True,
    "fastmath": True,
    "error_model": "numpy",
    "forceinline": True,
    "no_cfunc_wrapper": True,  # the wrapper is unused, and takes time to compile
}


def compile_kernel(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile `function` on first use, with a disk cache. Division by zero is not checked."""
    return cast(Callable[Parameters, Result], numba.njit(**_OPTIONS)(function))
