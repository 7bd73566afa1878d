"""Without the extras, the three commands work, and all else names the extra that it needs."""

import json
import re
import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version
from support import ROOT, write_causal_lm

PROGRAM = """
import json, sys

sys.modules |= dict.fromkeys(["transformers", "datasets", "pyarrow", "matplotlib", "wandb", "peft", "submitit"])
from jumpflow.cli import main

messages = []
for job in json.loads(sys.argv[1]):
    try:
        messages.append(main(job))
    except SystemExit as error:
        messages.append(error.code)
print(json.dumps(messages))
"""


def test_a_missing_extra_is_named(cli):
    write_causal_lm("lm", "llama")
    for name in ("a.parquet", "a.txt.zst"):
        Path(name).write_text("never read")
    train = ["train", *cli.small, "work_dir=refused"]
    jobs = [
        (["train", *cli.small, "data.tokenizer=bpe", "work_dir=run"], None),
        (["sample", "work_dir=run", "regex=[a-z ]+"], None),
        (["eval", "work_dir=run", "draws=2"], None),
        (["report", "run", "output=table.tex"], None),
        (["export", "work_dir=run", "output=export"], None),
        (["report", "run"], "plots"),
        (["frontier", "run"], "plots"),
        (["sample", "work_dir=lm"], "pretrained"),
        (["eval", "work_dir=run", "metrics=generative", "judge=lm"], "pretrained"),
        ([*train, "data.tokenizer=lm"], "pretrained"),
        ([*train, "data.train=a.parquet"], "datasets"),
        ([*train, "data.train=a.txt.zst"], "datasets"),
        ([*train, "logging.enable_wandb=true"], "wandb"),
    ]
    output = cli.spawn(json.dumps([job for job, _ in jobs]), program=["-c", PROGRAM])
    for (job, extra), message in zip(jobs, json.loads(output.out.splitlines()[-1]), strict=True):
        assert f"'.[{extra}]'" in message if extra else message is None, job
    assert not Path("refused").exists()


def test_the_wheel_has_every_package_and_each_range_ends_after_its_tested_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    files = [file for top in ("jumpflow", "flow", "model", "configs") for file in (ROOT / top).rglob("__init__.py")]
    packages = {".".join(file.parent.relative_to(ROOT).parts).removeprefix("jumpflow.") for file in files}
    assert {name.removeprefix("jumpflow.") for name in project["tool"]["setuptools"]["packages"]} == packages

    pins = dict(
        re.findall(r"^(\S+)==(\S+)", "".join(map(Path.read_text, ROOT.glob("requirements*.txt"))), re.MULTILINE)
    )
    ranges = [*project["project"]["dependencies"], *chain(*project["project"]["optional-dependencies"].values())]
    for wanted in (Requirement(each) for each in ranges if not each.startswith("jumpflow")):
        tested = Version(pins[wanted.name])
        assert tested in wanted.specifier and f"{tested.major}.{tested.minor + 1}" not in wanted.specifier
