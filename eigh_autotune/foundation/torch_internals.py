"""Every private name of torch that the package uses, and the questions that only they can answer.

One that a release has dropped is replaced by a slower public route if there is one, and otherwise raises when it is
used. Importing never fails.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from pkgutil import resolve_name
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

P = ParamSpec("P")
T = TypeVar("T")


def _find(name: str, substitute: Any = None) -> Any:
    def refuse(*_: object) -> None:
        raise RuntimeError(
            f"this call needs {name.replace(':', '.')}, which torch {torch.__version__} does not have: "
            "upgrade eigh_autotune, or install a release of torch that its README lists"
        )

    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return substitute or refuse


def _assume_so() -> bool:
    return True


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


# What may be watching a call. In doubt it goes through the operator, which serves all of them.
transforms_are_active = _find("torch:_C._are_functorch_transforms_active", _assume_so)
function_mode_is_active = _find("torch:_C._is_torch_function_mode_enabled", _assume_so)
dispatch_mode_is_active = _find("torch:_C._len_torch_dispatch_stack", _assume_so)
jit_is_tracing = _find("torch:_C._is_tracing", torch.jit.is_tracing)
is_subclass_like = _find("torch:_C._dispatch_isTensorSubclassLike")
# The types that know our operators.
OWN_TENSORS = (
    torch.Tensor,
    torch.nn.Parameter,
    _find("torch._subclasses.fake_tensor:FakeTensor", torch.Tensor),
    _find("torch._subclasses.functional_tensor:FunctionalTensor", torch.Tensor),
)

# Setting those aside.
disable_dynamo = _find("torch:_disable_dynamo", torch.compiler.disable)
without_function_modes = _find("torch:_C.DisableTorchFunction")
without_transforms = _find("torch:_C._DisableFuncTorch")
without_autocast = _find("torch:_C._DisableAutocast")
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
below_autograd = _find("torch:_C._AutoDispatchBelowADInplaceOrView")
_exclude_key = _find("torch:_C._SetExcludeDispatchKeyGuard")
_CONJUGATE, _NEGATIVE = _find("torch:_C.DispatchKey.Conjugate"), _find("torch:_C.DispatchKey.Negative")

# Autograd. The public class serves all but `torch.func`.
SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction", torch.autograd.Function)
single_level = _find("torch._functorch.utils:enable_single_level_autograd_function", nullcontext)
set_forward_grad = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
unpack_dual = _find("torch:_unpack_dual", lambda a, level: forward_ad.unpack_dual(a, level=level))

# These take half the host time of their public forms.
current_device = _find("torch:_C._cuda_getDevice", torch.cuda.current_device)
raw_stream = _find("torch:_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
is_capturing = _find("torch:_C._cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
is_deterministic = _find("torch:_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
empty_strided_cuda = _find("torch:_C._dynamo.guards._empty_strided_cuda", _empty_strided)

DYNAMO = "torch._dynamo"  # Imported by whoever compiles.
EXTENSION_FILE = _find("torch:_C.__file__", torch.__file__)


@contextmanager
def resolving_lazy_views() -> Iterator[None]:
    """Has torch resolve lazy conjugates and negations, whatever the caller has switched off."""
    with _exclude_key(_CONJUGATE, False), _exclude_key(_NEGATIVE, False):
        yield


def is_watched() -> bool:
    """Whether anything is tracing, transforming or intercepting calls."""
    return bool(
        is_compiling()
        or transforms_are_active()
        or dispatch_mode_is_active()
        or function_mode_is_active()
        or jit_is_tracing()
    )


def is_eager(*tensors: torch.Tensor) -> bool:
    """Whether the tensors have data, and nothing watches the call."""
    return not is_watched() and all([type(a) is torch.Tensor or type(a) is torch.nn.Parameter for a in tensors])


def is_differentiated(a: torch.Tensor) -> bool:
    """Whether reverse or forward mode is following `a`."""
    if a.requires_grad and torch.is_grad_enabled():
        return True
    return getattr(forward_ad, "_current_level", 0) >= 0 and forward_ad.unpack_dual(a).tangent is not None


def is_differentiated_in_operator(a: torch.Tensor) -> bool:
    """A compiled graph opens its dual level without telling `forward_ad`, so the tensor itself is asked."""
    return is_differentiated(a) or unpack_dual(a, 0)[1] is not None


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without its slow import in applications that never compile."""
    disabled = disable_dynamo(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (disabled if DYNAMO in sys.modules else function)(*args, **kwargs)

    return call
