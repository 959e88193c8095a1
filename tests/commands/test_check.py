import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import shapely

from morphoslide.cli import main
from morphoslide.commands import _check_slides
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field

HALVES = {"Tumor": (0, 0, 200, 400), "Stroma": (200, 0, 400, 400)}


@pytest.fixture(scope="module")
def slide_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    rgb = render_field("tumour", size_um=200, mpp=0.5, seed=0)[0]
    write_aperio(directory / "good.svs", rgb, 0.5)
    write_aperio(directory / "unscaled.svs", rgb[::-1].copy(), None)
    write_aperio(directory / "mirrored.svs", rgb[:, ::-1].copy(), 0.5)
    write_aperio(directory / "blank.svs", np.full_like(rgb, 243), 0.5)
    return directory


@pytest.fixture
def run_check(slide_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("config").mkdir()
    Path("in").symlink_to(slide_directory)

    def write_and_check(*rows, config="block_px: 200"):
        Path("slides.csv").write_text("\n".join(["slide_id,path,patient_id,annotation,mpp", *rows]))
        Path("config/config.yaml").write_text(f"slides: slides.csv\n{config}")
        exit_status = main(["check"])
        assert not Path("results").exists()
        return exit_status, capsys.readouterr().out

    return write_and_check


def write_annotation(name, boxes):
    features = [
        {"geometry": shapely.box(*box).__geo_interface__, "properties": {"classification": label}}
        for label, box in boxes.items()
    ]
    Path(name).write_text(json.dumps(features))


def test_check_summarises_valid_study(run_check):
    write_annotation("a.json", HALVES)
    write_annotation("b.json", {"tumor ": (0, 0, 200, 200), "Tumour": (200, 0, 400, 400), "": (0, 0, 9, 9)})
    Path("clinical.csv").write_text("patient_id,time,event\n007,10,1\n8,20,0\n9,5,1")
    exit_status, output = run_check(
        *("a,in/good.svs,007,a.json", "b,in/unscaled.svs,8,b.json,0.5", "c,in/mirrored.svs,7"),
        "d,in/good.svs,007",
        config="clinical: clinical.csv\nclasses: {tumour: Tumor}",
    )
    assert exit_status == 0
    assert re.search(r"Stroma +50 +0 +1\nTumor +125 +0 +2\n", output)
    for expected in (
        "Tissue: 0.2 mm^2",
        "CPU minutes",
        "`patches` is the annotated area in whole patches",
        "without a class: 1",
        "Stroma comes from one patient",
        "the same file: a, d",
        "count as different: 007, 7",
        "(not in the clinical table): 7.",
        "(no analysed slide): 9.",
    ):
        assert expected in output


def test_check_lists_all_problems_at_once(run_check):
    write_annotation("far.json", {"Tumor": (9000, 9000, 9900, 9900)})
    Path("cut.json").write_text('{"features": [')
    Path("clinical.csv").write_text("patient_id,time,event\n1,10,perhaps")
    exit_status, output = run_check(
        *("a,in/good.svs,1,,forty", "b,in/absent.svs", "c,in/unscaled.svs,1", "d,in/blank.svs"),
        *("e,in/good.svs,1,far.json", "f,in/good.svs,1,cut.json", "g,in/good.svs,1,absent.json"),
        "h,in/unscaled.svs,1,far.json",
        config="segmentor: unet\nblock_px: 1\nclinical: clinical.csv\nexamples: absent.tsv",
    )
    exclusions, errors = output.split("Slides that will be excluded (3)")[1].split(
        "Problems that stop the run (9)"
    )
    assert exit_status == 1
    assert all(
        text in exclusions for text in ("absent.svs does not exist", "`mpp` column", "No usable tissue")
    )
    for expected in (
        *("Did you mean `segmenter`", "block_px", "absent.tsv", "line 2: mpp is 'forty'", "perhaps"),
        *("mostly misses", "cut.json", "absent.json", "Slide h has an annotation but cannot be used"),
    ):
        assert errors.count(expected) == 1


def test_check_reports_missing_annotation_once(run_check):
    assert run_check("a,in/good.svs,1,absent.json")[1].count("absent.json") == 1


def test_check_accepts_small_regions_or_suggests_block_size(run_check):
    write_annotation("a.json", {"Tumor": (0, 0, 200, 400), "Necrosis": (300, 300, 400, 400)})
    exit_status, output = run_check("a,in/good.svs,1,a.json")
    assert exit_status == 0
    assert "Necrosis: 0.0025 of the 0.0025 mm^2" in output
    exit_status, output = run_check("a,in/good.svs,1,a.json", config="method: context\nblock_px: 200")
    assert exit_status == 1
    assert "Necrosis: 0 of the 0.0025 mm^2 annotated on tissue is used" in output
    assert "`block_px: 100` would use 0.0025" in output


def test_check_reports_invalid_yaml(run_check):
    exit_status, output = run_check("a,in/good.svs", config="classes: {a")
    assert exit_status == 1
    assert "config/config.yaml: " in output


def test_decoder_crash_excludes_only_its_slide(run_check, monkeypatch):
    open_slide = _check_slides.open_slide

    def crash_on_blank_slide(path, mpp):
        if path.name == "blank.svs":
            os.kill(os.getpid(), signal.SIGKILL)
        return open_slide(path, mpp)

    monkeypatch.setattr(_check_slides, "open_slide", crash_on_blank_slide)
    _, output = run_check("a,in/blank.svs", "b,in/good.svs")
    assert "Slide a: Reading in/blank.svs crashed" in output
    assert "1 usable" in output


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            "block_px: 200\ndictionary_size: 16\nmethod: context",
            "needs 3 labelled blocks or images, but Stroma has 2",
        ),
        ("block_px: 100\ndictionary_size: 4000\nmethod: context", "too few for 4000 atoms"),
        ("block_px: 100\ndictionary_size: 16\nclasses: {Tumro: Stroma2}", "has the class 'Tumro'"),
        ("block_px: 100\ndictionary_size: 16\nblock_px: 100", "`block_px` is given twice, also on line 2"),
        ("block_px: 100\ndictionary_size: 16\nsegmenter_file: a.json", "a.json is damaged or is not an ONNX"),
        (
            "block_px: 100\ndictionary_size: 16\nclinical: c.csv\nsurvival: {tme: days}",
            "`tme` is not a setting",
        ),
    ],
)
def test_check_reports_late_failure_as_one_problem(run_check, config, message):
    write_annotation("a.json", HALVES)
    Path("c.csv").write_text("patient_id,days,event\n1,10,1")
    exit_status, output = run_check("a,in/good.svs,1,a.json", config=config)
    assert exit_status == 1
    assert message in output.partition("Problems that stop the run (1)")[2]


def test_closed_stdout_causes_no_traceback(run_check):
    run_check("a,in/good.svs")
    command = [sys.executable, "-c", "import sys, morphoslide.cli as cli; sys.exit(cli.main())", "check"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_check_groups_slides_with_same_error(run_check):
    rows = [f"s{index},unmounted/{index}.svs,p{index}" for index in range(30)]
    exit_status, output = run_check("a,in/good.svs,1", *rows)
    assert exit_status == 1
    assert "Slides that will be excluded (1)" in output
    assert "The same applies to 29 more: slide s1, slide s2" in output
