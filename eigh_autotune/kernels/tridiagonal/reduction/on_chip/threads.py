"""Gluon from the point of view of one thread, for kernels whose speed is set by a chain of delays and by registers.

Scalars, and small tensors that lie wholly in a thread, derive from `thread_index` and so differ between threads. Gluon
takes them to be the same in all. That does no harm as long as memory and other threads are reached only through this
module, and it leaves each address and each barrier to the kernel.

An address is a pointer to global memory, or an integer that counts bytes of shared memory. A complex number's
parts (`field.py`) lie side by side in the first, and the imaginary one IMAGINARY words on in the second.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import Number, is_complex
from eigh_autotune.kernels.runtime.releases import SHARED_BASE

IMAGINARY = gl.constexpr(128)


@gluon.constexpr_function
def word_bytes(x: Number) -> int:
    """Of a real number, or of one part."""
    return (x[0] if isinstance(x, tuple | tl.tuple) else x).dtype.primitive_bitwidth // 8


@gluon.constexpr_function
def _layout(shape: list[int], warps: int) -> gl.BlockedLayout:
    rest = [1] * (len(shape) - 1)
    return gl.BlockedLayout(list(shape), [32, *rest], [warps, *rest], list(range(len(shape)))[::-1])


@gluon.jit
def count(SIZE: gl.constexpr) -> gl.tensor:
    """0 to SIZE - 1, all in each thread."""
    return gl.arange(0, SIZE, _layout([SIZE], gl.num_warps()))


@gluon.jit
def spread(x: Number, VIEW: gl.constexpr, SHAPE: gl.constexpr) -> Number:
    """x reshaped to VIEW and broadcast to SHAPE, with its registers in row-major order."""
    if is_complex(x):
        return spread(x[0], VIEW, SHAPE), spread(x[1], VIEW, SHAPE)
    else:
        x = gl.convert_layout(x.reshape(VIEW), _layout(SHAPE, gl.num_warps()), assert_trivial=True)
        return x.broadcast_to(SHAPE)


@gluon.jit
def viewed(x: Number, SHAPE: gl.constexpr) -> Number:
    return spread(x, SHAPE, SHAPE)


@gluon.jit
def zero_of(real: gl.constexpr, COMPLEX: gl.constexpr) -> Number:
    zero = gl.full([], 0, real)
    return (zero, zero) if COMPLEX else zero


@gluon.jit
def thread_index() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1)


@gluon.jit
def clock() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], gl.uint32, False, 1)


@gluon.jit
def shared_memory(BYTES: gl.constexpr) -> gl.tensor:
    """The address of that many bytes. It must be the kernel's only allocation."""
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    room = gl.allocate_shared_memory(gl.int32, [(BYTES + 3) // 4, 1], flat)
    room.index(0).store(count(1))  # Or it would be dropped as unused.
    tl.debug_barrier()
    return gl.inline_asm_elementwise(SHARED_BASE, "=r", [], gl.int32, True, 1)


@gluon.jit
def _from_lane(x: gl.tensor, LANES: gl.constexpr) -> gl.tensor:
    """x from the lane whose index differs by the bits of LANES."""
    if x.dtype == gl.float64:
        bits = x.to(gl.int64, bitcast=True)
        high, low = _from_lane((bits >> 32).to(gl.int32), LANES), _from_lane(bits.to(gl.uint32), LANES)
        return (high.to(gl.int64) << 32 | low.to(gl.int64)).to(x.dtype, bitcast=True)
    else:
        return gl.inline_asm_elementwise(
            "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,r", [x, LANES], x.dtype, False, 1
        )


@gluon.jit
def held(x: gl.tensor) -> gl.tensor:
    """x, which the compiler can now neither work out again when it is needed nor see to be the same in all threads."""
    return _from_lane(x, 0)


@gluon.jit
def held_one() -> gl.tensor:
    """The compiler would see through `held(1)`."""
    return gl.minimum(held(thread_index() + 1), 1)


@gluon.jit
def lane_sum(x: Number, LANES: gl.constexpr = 32, APART: gl.constexpr = 1) -> Number:
    """The sum over the lanes that are a multiple of APART apart within each aligned group, in all of them."""
    if LANES == APART:
        return x
    elif is_complex(x):
        return lane_sum((x[0] + _from_lane(x[0], LANES // 2), x[1] + _from_lane(x[1], LANES // 2)), LANES // 2, APART)
    else:
        return lane_sum(x + _from_lane(x, LANES // 2), LANES // 2, APART)


@gluon.jit
def in_any_lane(flag: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("vote.sync.any.pred $0, $1, -1;", "=b,b", [flag], gl.int1, False, 1)


@gluon.constexpr_function
def _access(kind: str, address: gl.dtype, dtype: gl.dtype, run: int, site: int) -> tuple[str, str]:
    """PTX for `load` or `store`. Operands come `run` at a time: results, words, addresses, masks."""
    width, first = dtype.primitive_bitwidth, 0 if kind == "ld" else run
    space, pointer = ("relaxed.gpu.global", "l") if address.is_ptr() else ("shared", "r")
    words, place = "{" + ", ".join(f"${first + word}" for word in range(run)) + "}", f"[${2 * run}]"
    operands = f"{words}, {place}" if kind == "ld" else f"{place}, {words}"
    access = f"{kind}.{space}{f'.v{run}' * (run > 1)}.b{width} {operands}"
    text = f"{{ .reg .pred p{site}; setp.ne.b32 p{site}, ${3 * run}, 0; @p{site} {access}; }}"
    register = ("fd" if dtype.is_floating() else "rl")[width == 64]
    kept = [str(word) for word in range(run)] if kind == "ld" else [register] * run
    return text, ",".join([f"={register}"] * run + kept + [pointer] * run + ["r"] * run)


@gluon.jit
def _integer(address: gl.tensor) -> gl.tensor:
    return address.to(gl.int64) if address.dtype.is_ptr() else address


@gluon.jit
def _imaginary(address: gl.tensor, x: gl.tuple) -> gl.tensor:
    return address + (1 if address.dtype.is_ptr() else IMAGINARY * word_bytes(x))


@gluon.jit
def load(address: gl.tensor, other: Number, mask: gl.tensor = True, RUN: gl.constexpr = 1) -> Number:
    """Numbers of the type of `other`, or that where masked. Words go in aligned runs, which share their mask."""
    if is_complex(other):
        return load(address, other[0], mask, RUN), load(_imaginary(address, other), other[1], mask, RUN)
    else:
        ptx: gl.constexpr = _access("ld", address.dtype, other.dtype, RUN, 0)
        operands = [other, _integer(address), gl.to_tensor(mask).to(gl.int32)]
        return gl.inline_asm_elementwise(ptx[0], ptx[1], operands, other.dtype, False, RUN)


@gluon.jit
def load_by_warp(address: gl.tensor) -> gl.tensor:
    """Four lines of 32 floats in shared memory, in one instruction: lane k gets entry k of each.

    Lane k names 16 bytes, the (k % 8)th of line k // 8. Addresses come four at a time, and the first counts.
    """
    ptx: gl.constexpr = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(ptx, "=f,=f,=f,=f,r,r,r,r", [address], gl.float32, False, 4)


@gluon.jit
def store(
    address: gl.tensor, value: Number, mask: gl.tensor = True, RUN: gl.constexpr = 1, SITE: gl.constexpr = 0
) -> None:
    """The compiler merges like stores of two branches, and copies each word to do so, unless their SITEs differ."""
    if is_complex(value):
        store(address, value[0], mask, RUN, SITE)
        store(_imaginary(address, value), value[1], mask, RUN, SITE)
    else:
        ptx: gl.constexpr = _access("st", address.dtype, value.dtype, RUN, SITE)
        operands = [value, _integer(address), gl.to_tensor(mask).to(gl.int32)]
        gl.inline_asm_elementwise(ptx[0], ptx[1], operands, value.dtype, False, RUN)


@gluon.jit
def keep_order() -> None:
    """The compiler moves no access to memory across this, and so cannot load early what it has no registers for."""
    gl.inline_asm_elementwise("bar.warp.sync -1; mov.u32 $0, 0;", "=r", [], gl.int32, False, 1)
