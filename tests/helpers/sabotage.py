"""Kernels that go wrong, to be launched after a solver's own."""

import triton
import triton.language as tl


@triton.jit
def wrong(Values, upper):
    tl.store(Values, tl.load(Values) * 1.01 - 0.01)


@triton.jit
def uncompilable(Values, upper):
    tl.static_assert(False, "sabotaged")


@triton.jit
def refused(Values, upper):
    pass


@triton.jit
def crashing(Values, upper):
    tl.store(Values + (1 << 44), 0.0)


def sabotaged(schedule_of, how):
    """A solver's `schedule` method, with one more launch."""

    def schedule(*arguments):
        launches = schedule_of(*arguments)
        _, upper, values, *_ = launches.parameters
        if how == "refused":  # No card holds this many programs at once.
            launches.launch(refused, 1 << 20, values, upper, launch_cooperative_grid=True)
        else:
            launches.launch(globals()[how], 1, values, upper)
        return launches

    return schedule
