"""What `make quickstart` runs beside the three commands."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

from support import ROOT, snapshot

from jumpflow.training.workdir import WorkDir


def test_its_corpus_is_the_prose_of_docstrings():
    Path("a.py").write_text('def f():\n    """Add two\n    numbers.\n\n    >>> f()\n\n    Return the sum.\n    """\n')
    tool = runpy.run_path(str(ROOT / "tools/docstrings.py"))
    assert list(tool["prose_of"](Path("a.py"))) == ["Add two numbers. Return the sum."]
    modules = list(tool["modules"]())
    assert Path(re.__file__) in modules and not any("site-packages" in file.parts for file in modules)


def test_a_folder_that_no_longer_fits_is_moved_aside_whole(cli, monkeypatch):
    def move_aside(*keys):
        monkeypatch.setattr(sys, "argv", ["move_aside.py", *cli.small, "work_dir=run", *keys])
        runpy.run_path(str(ROOT / "tools/move_aside.py"), run_name="__main__")

    before = snapshot(cli.train("run"))
    Path("run.old1").mkdir()
    move_aside("optim.n_iters=20")  # it can be resumed
    move_aside("data.train=missing.txt")
    (live := WorkDir(Path("run"))).hold()
    move_aside("model.length=8")
    live.release()
    assert snapshot("run") == before
    move_aside("model.length=8")
    assert not Path("run").exists() and sorted(snapshot("run.old2").values()) == sorted(before.values())


def test_the_command_shows_its_sampling_settings_and_takes_another_folder():
    plan = subprocess.run(["make", "-n", "quickstart", "RUN=mine"], cwd=ROOT, capture_output=True, text=True).stdout
    assert (
        re.search(r"sample\.py work_dir=mine sampler=\w+ temperature=[\d.]+\n", plan) and "runs/quickstart" not in plan
    )
