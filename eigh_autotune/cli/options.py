"""The options that the commands share, read as people type them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, get_args

import torch
import typer

from eigh_autotune.benchmark.suites import SUITES, Case
from eigh_autotune.cli.output import fail
from eigh_autotune.foundation import settings
from eigh_autotune.foundation.shapes import Shape, of_text
from eigh_autotune.plans.format import Device
from eigh_autotune.problem import Accuracy

DTYPES = {
    torch.float32: ("float32", "fp32", "f32", "float", "single"),
    torch.float64: ("float64", "fp64", "f64", "double"),
    torch.complex64: ("complex64", "cfloat"),
    torch.complex128: ("complex128", "cdouble"),
}
GIVEN = "shapes"  # The suite of the cases that `--shape` names.
CPU_WORK = 2e9  # The largest batch * n^3 among the shapes that a CPU gets by default: seconds for one call.


def parse_shape(text: str) -> Shape:
    """BATCHxN, or the tensor's own BATCHxNxN."""
    shape = of_text(text)
    if not shape or 0 in shape:
        raise typer.BadParameter(f"{text!r} is not BATCHxN with both at least 1, such as 640x512 or 1x2048")
    return shape


def parse_dtype(text: str) -> torch.dtype:
    for dtype, names in DTYPES.items():
        if text.strip().lower().removeprefix("torch.") in names:
            return dtype
    raise typer.BadParameter(f"{text!r} is not one of {', '.join(names[0] for names in DTYPES.values())}")


def parse_seconds(text: str) -> float:
    try:
        return settings.parse("budget", text, "it")
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def one_of(choices: Iterable[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        name = text.strip().lower().replace("-", "_")
        if name not in choices:
            raise typer.BadParameter(f"{text!r} is not one of {', '.join(choices)}")
        return name

    return parse


# Typer reads annotations to choose a parser, and knows none of the types that ours return; hence `Any`.
Gpu = Annotated[str | None, typer.Option(metavar="NAME", help="Use the attached GPU of this name, such as H100.")]
DeviceName = Annotated[
    str | None,
    typer.Option("--device", metavar="NAME", help="cpu, cuda or cuda:N. Default: the first GPU, else the CPU."),
]
Shapes = Annotated[
    list[Any] | None,
    typer.Option("--shape", parser=parse_shape, metavar="BATCHxN", help="Such as 640x512. Repeatable."),
]
Suites = Annotated[
    list[str] | None,
    typer.Option("--suite", parser=one_of(SUITES), metavar="NAME", help=f"{', '.join(SUITES)}. Repeatable."),
]
Dtypes = Annotated[
    list[Any] | None,
    typer.Option(
        "--dtype", parser=parse_dtype, metavar="NAME", help="float32, float64, complex64 or complex128. Repeatable."
    ),
]
Tier = Annotated[
    Any, typer.Option("--accuracy", parser=one_of(get_args(Accuracy)), metavar="full|fast", help="The accuracy tier.")
]
Timeout = Annotated[
    float,
    typer.Option(parser=parse_seconds, metavar="SECONDS", help="A measurement that takes longer counts as a hang."),
]
ValuesOnly = Annotated[bool, typer.Option("--values-only", help="Eigenvalues alone, as eigvalsh computes them.")]


def attached() -> list[torch.device]:
    """The GPUs, then the CPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [*(torch.device("cuda", index) for index in range(gpus)), torch.device("cpu")]


def is_called(name: str, wanted: str) -> bool:
    """Whether `wanted` spells a run of whole words of a card's name: `b200` is an NVIDIA B200, and no GB200."""
    words, spelled = (
        [word for word in re.findall("[a-z0-9]+", text.lower()) if word != "nvidia"] for text in (name, wanted)
    )
    runs = ("".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop))
    return "".join(spelled) in runs


def choose_device(gpu: str | None, name: str | None) -> torch.device:
    """The first attached device that fits both options."""
    kinds = {device: Device.of(device) for device in attached()}
    choices = list(kinds)
    listing = "Attached devices:" + "".join(f"\n  {device!s:<7} {kind}" for device, kind in kinds.items())
    if name is not None:
        wanted = name.replace(" ", "").lower().replace("gpu", "cuda")
        choices = [device for device in choices if wanted in (device.type, f"{device.type}:{device.index or 0}")]
        if not choices:
            fail(f"there is no device {name!r}. {listing}")
    if gpu is not None:
        choices = [device for device in choices if device.type == "cuda" and is_called(kinds[device].name, gpu)]
        if not choices:
            fail(f"no GPU called {gpu!r} is attached{f' as {name}' if name else ''}. {listing}")
        if len({kinds[device] for device in choices}) > 1:
            fail(f"{gpu!r} fits more than one kind of GPU: choose with --device. {listing}")
    return choices[0]


def list_cases(
    suites: Sequence[str] | None,
    shapes: Sequence[Shape] | None,
    dtypes: Sequence[torch.dtype] | None,
    values_only: bool,
    default: Sequence[str],
    family: str | None = None,
) -> list[tuple[str, Case]]:
    """The cases that the options name, each with its suite; if they name none, those of the `default` suites."""
    cases = [(suite, case) for suite in suites or (() if shapes else default) for case in SUITES[suite]]
    cases += [(GIVEN, Case((shape,))) for shape in shapes or ()]
    cases = [
        (suite, case._replace(family=family or case.family, dtype=dtype, vectors=case.vectors and not values_only))
        for suite, case in cases
        for dtype in dtypes or [case.dtype]
        if not (values_only and (len(case.shapes) > 1 or case.task))
    ]
    if not cases:
        fail(f"the {' and '.join(suites or ())} suite needs vectors, as eigh_many and the functions do", 2)
    return list(dict.fromkeys(cases))


def fit_cases(cases: list[tuple[str, Case]], device: torch.device, named: bool) -> list[tuple[str, Case]]:
    """Refuses a case that the device cannot hold. Unless they were `named`, a CPU gets only the quick ones."""
    if device.type == "cpu" and not named:
        cases = [(suite, case) for suite, case in cases if sum(batch * n**3 for batch, n in case.shapes) <= CPU_WORK]
    for _, case in cases:
        _check_fits(case, device)
    return cases


def _check_fits(case: Case, device: torch.device) -> None:
    size = sum(problem.input_bytes for problem in case.problems(device, "full"))
    if device.type == "cuda":
        fits = size <= torch.cuda.get_device_properties(device).total_memory
    else:
        try:  # Touches no page.
            fits = size < 2**63 and torch.empty(size, dtype=torch.uint8) is not None
        except RuntimeError:
            fits = False
    if not fits:
        fail(f"{case} is {size / 2**30:,.0f} GiB of input, more than {Device.of(device)} has memory for", 2)
