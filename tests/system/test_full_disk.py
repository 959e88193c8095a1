import shutil
import subprocess

import pytest

from studies import UNANNOTATED, SubprocessStudy, list_messages

pytestmark = pytest.mark.system


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize("free_bytes", [0, 100_000, 500_000])
def test_full_disk_fails_run_and_excludes_no_slide(finished_study, small_disk, free_bytes):
    study = SubprocessStudy(finished_study.copy(small_disk / "study").path)
    expected_checksums = study.hash_files("results/*.tsv")
    for stage in ("work/tissue", "nuclei/unet", "work/maps"):
        (study / f"results/{stage}/{UNANNOTATED}.h5").unlink()
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - free_bytes))
    targets = "results/slides.tsv", f"results/nuclei/unet/{UNANNOTATED}.h5"
    run = study.try_run(*targets)
    assert run.status != 0
    (message,) = list_messages(run.text)
    assert message.startswith("morphoslide: No space left")
    assert study.hash_files("results/*.tsv") == expected_checksums

    (small_disk / "filler").unlink()
    study.run("--unlock")
    study.run(*targets)
    assert study.hash_files("results/*.tsv") == expected_checksums
