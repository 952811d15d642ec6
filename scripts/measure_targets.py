"""Measures what `eigh-tune bench` does not, section by section.

    python scripts/measure_targets.py diagonal dispatch edges scaling [--json FILE]
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python scripts/measure_targets.py memcheck-cases

A section that tunes saves nothing, and the others run the plans in force. Run `memcheck-cases` once without the
sanitizer first, so that its kernels are compiled.
"""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from targets import first_calls, recipes, soundness, warm_calls
from targets.shared import Options, Rows

from eigh_autotune import configure, explain

SECTIONS: dict[str, Callable[[Options], Rows]] = {
    "diagonal": warm_calls.diagonal,
    "dispatch": warm_calls.dispatch_cost,
    "edges": warm_calls.edges,
    "scaling": warm_calls.scaling,
    "library": warm_calls.library,
    "backward": warm_calls.backward,
    "cpu": warm_calls.beside_lapack,
    "first-call": first_calls.first_call,
    "first-large-call": first_calls.first_large_call,
    "first-use": first_calls.first_use,
    "many-shapes": first_calls.many_shapes,
    "many-shapes-unplanned": first_calls.many_shapes_unplanned,
    "cpu-program": first_calls.cpu_program,
    "search": first_calls.search_quality,
    "recipes": recipes.recipes,
    "structured": soundness.structured,
    "large": soundness.large,
    "memcheck-cases": soundness.memcheck_cases,
}


def measured(name: str, options: Options) -> Rows:
    """A section's rows. An exception ends it with a row that says so."""
    try:
        with configure(mode="replay"):
            yield from SECTIONS[name](options)
    except Exception as error:
        traceback.print_exc(-3)
        yield {"fault": f"{type(error).__name__}: {str(error)[-200:]}"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:22} {section.__doc__}" for name, section in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="+", type=str.lower, choices=SECTIONS, metavar="SECTION")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--json", type=Path, help="write the rows to this file too, as they come")
    parser.add_argument("--limit", type=int, help="search only this many of the five shapes")
    parser.add_argument("--seed", type=int, default=0, help="for the shapes that are drawn at random")
    parser.add_argument("--small", action="store_true", help="shrink the shapes, to try the script out")
    options = parser.parse_args()
    try:
        options.device = explain((1, 2), device=options.device).problem.device
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    rows = []
    for name in options.sections:
        began = time.monotonic()
        for row in measured(name, options):
            shown = {key: f"{value:.4g}" if isinstance(value, float) else value for key, value in row.items()}
            print(name, *(f"{key}={value}" for key, value in shown.items() if value is not None), flush=True)
            rows.append({"section": name, **row})
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1) + "\n")
        print(f"{name} took {time.monotonic() - began:.1f} s", flush=True)
    sys.exit(any(row.get("fault") for row in rows))


if __name__ == "__main__":
    main()
