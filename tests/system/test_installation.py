import os
import shutil
import subprocess
import sys

import pytest

from morphoslide.core.tables import read_table
from morphoslide.planning.location import WORKFLOW
from morphoslide.synthetic.study import write_study
from studies import ANNOTATED, SLIDES

pytestmark = pytest.mark.system


def run_command(*command, **options):
    subprocess.run(command, check=True, timeout=1200, **options)


def install_with_pip(prefix, source):
    run_command(sys.executable, "-m", "venv", prefix)
    run_command(prefix / "bin/pip", "install", "--quiet", "--no-compile", source)


def install_from_wheel(prefix):
    # uv builds the wheel from the source archive, so this tests both.
    run_command(
        WORKFLOW / ".venv-tools/bin/uv",
        "build",
        "--python",
        sys.executable,
        "--out-dir",
        prefix.parent / "dist",
        WORKFLOW,
    )
    install_with_pip(prefix, *prefix.parent.glob("dist/*.whl"))


def install_from_git(prefix):
    install_with_pip(prefix, f"git+{WORKFLOW.as_uri()}")


def install_with_conda(prefix):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    run_command(
        "micromamba",
        "create",
        "--yes",
        "--quiet",
        "--prefix",
        prefix,
        "--file",
        WORKFLOW / "envs/morphoslide.yaml",
    )


@pytest.mark.parametrize("install", [install_from_wheel, install_from_git, install_with_conda])
def test_installed_package_runs_study_outside_checkout(install, tmp_path):
    prefix = tmp_path / "environment"
    data = tmp_path / "data"
    study = tmp_path / "study"
    install(prefix)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env["PATH"] = f"{prefix / 'bin'}:{os.defpath}"
    script = "from morphoslide.planning.location import WORKFLOW; print(WORKFLOW)"
    assert subprocess.check_output(["python", "-c", script], env=env, cwd=tmp_path, text=True).startswith(
        str(prefix)
    )

    truth = write_study(data, slides=len(SLIDES), annotated=len(ANNOTATED), size_um=900)
    inputs = ["--slides", data / "slides", "--annotations", data / "annotations"]
    run_command("morphoslide", "init", study, *inputs, env=env, cwd=tmp_path)
    run_command("snakemake", "--cores", "2", env=env, cwd=study)

    slides = read_table(study / "results/slides.tsv").set_index("slide_id")
    truth = truth.set_index("slide_id")
    assert slides["status"].to_dict() == dict.fromkeys(SLIDES, "ok")
    assert slides["fraction_tumour"].to_dict() == pytest.approx(truth["fraction_tumour"].to_dict(), abs=0.1)
    assert (study / "results/report/index.html").is_file()
    assert (study / "profiles/slurm/config.yaml").is_file()
