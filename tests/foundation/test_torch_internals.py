"""A release of torch may drop any of its private names."""

import re
from pathlib import Path

from interface import outputs, start_python

import eigh_autotune
from eigh_autotune.foundation import torch_internals

PACKAGE = Path(eigh_autotune.__file__).parent

# Hides the names that contain any of the arguments from the package, and from it alone.
WITHOUT = """
import os, pkgutil, sys, torch
find = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: find(name + "_gone" * any(part in name for part in sys.argv[1:]))
os.environ["EIGH_AUTOTUNE_MODE"] = "replay"
from eigh_autotune import eigh

a = torch.tensor([[2.0, 1], [1, 2]], requires_grad=True)
try:
    values = eigh(a).eigenvalues
    print(values.round(decimals=4).tolist(), torch.autograd.grad(values.sum(), a)[0].round(decimals=4).abs().tolist())
except RuntimeError as error:
    print(error)
"""


def test_a_missing_name_gives_the_public_route_or_an_error_that_names_it():
    replaceable = "_is_", "_len_", "_are_", "_subclasses", "_disable_dynamo", "ingle", "_unpack", "_cuda"
    some, every = outputs(start_python("-c", WITHOUT, *replaceable), start_python("-c", WITHOUT, "_"))
    assert some.strip() == "[1.0, 3.0] [[1.0, 0.0], [0.0, 1.0]]"
    assert re.match(r"this call needs torch\._C\.\w+, which torch \S+ does not have", every)


def naming(pattern):
    return {path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())}


def test_private_names_stay_in_their_places():
    assert naming(r"\b(torch|forward_ad)[\w.]*[.:]_(?!_version)|from torch\S* import _") == {
        Path(torch_internals.__file__)
    }
    insides = naming(r"from triton\.(compiler|runtime|backends|_)|gluon\._|global_smem")
    assert {path.parent for path in insides} == {PACKAGE / "kernels" / "runtime"}
