import runpy
from pathlib import Path
from xml.etree import ElementTree

from eigh_autotune.benchmark.run import Results, Row
from eigh_autotune.plans.format import Device

SCRIPT = Path(__file__).parents[2] / "scripts" / "plot_speedups.py"


def results(path, tier, *rows):
    card = Device(type="cuda", name="NVIDIA H200", capability="9.0", processors=132)
    rows = [Row(family="dense(0)", dtype="float32", vectors=True, **row) for row in rows]
    path.write_text(Results(device=card, versions={}, accuracy=tier, rows=rows, means=[]).model_dump_json())
    return str(path)


def test_the_figure_joins_the_sound_rows_of_all_files_and_is_reproducible(tmp_path, capsys):
    files = [
        results(tmp_path / "a.json", "full", dict(suite="contest", shape="2x8", speedup=2)),
        results(
            tmp_path / "b.json",
            "full",
            dict(suite="contest", shape="3x8", speedup=8),
            dict(suite="contest", shape="4x8", speedup=99, fault="residual 11 exceeds 10"),
            dict(suite="wide", shape="5x8", speedup=3),
            dict(suite="wide", shape="5x8", speedup=99, requested="torch"),
            dict(suite="random", shape="6x8", speedup=7),
        ),
        results(tmp_path / "c.json", "fast", dict(suite="contest", shape="2x8", speedup=5)),
    ]
    main, first, second = runpy.run_path(str(SCRIPT))["main"], tmp_path / "first.svg", tmp_path / "second.svg"
    for path in first, second:
        main([*files, "--out", str(path)])
    assert first.read_bytes() == second.read_bytes()
    texts = {text.strip() for text in ElementTree.parse(first).getroot().itertext()}
    assert {"2x8", "3x8", "5x8", "H200, full: 4.00x", "H200, fast: 5.00x", "H200, full: 3.00x"} <= texts
    assert not {"4x8", "6x8"} & texts
    assert "random, H200, full: 7.00x geometric mean over 1 case" in capsys.readouterr().out


def test_results_saved_again_by_a_windows_editor_are_read(tmp_path, capsys):
    path = Path(results(tmp_path / "a.json", "full", dict(suite="contest", shape="2x8", speedup=2)))
    path.write_text(path.read_text() + "\n", "utf-8-sig", newline="\r\n")
    runpy.run_path(str(SCRIPT))["main"]([str(path), "--out", str(tmp_path / "figure.svg")])
    assert "contest, H200, full: 2.00x" in capsys.readouterr().out
