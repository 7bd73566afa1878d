"""The docs, held against the code. `python tests/commands/test_docs.py` writes the reference and train.yaml anew."""

import importlib
import re
import runpy
import shlex
from pathlib import Path

import pytest
import yaml
from support import losses

from jumpflow.cli import COMMANDS
from jumpflow.config.arguments import for_each_job
from jumpflow.config.fields import default_of, defaults_of, flatten, leaves
from jumpflow.config.reference import entries
from jumpflow.config.train import TrainConfig

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def as_code(text):
    return re.sub("<mask:.>", r"`\g<0>`", text)


def reference():
    """A key that an earlier command has, with the same default and meaning, is only named."""
    parts, seen = (
        ["# Reference\n\nEvery command takes `KEY=VALUE` arguments, and lists them with `--help all`.\n"],
        set(),
    )
    for name, meaning in COMMANDS.items():
        rows = list(entries(importlib.import_module(f"jumpflow.commands.{name}").KEYS))
        parts.append(f"## {name}\n\n{meaning}\n")
        if new := [row for row in rows if row not in seen]:
            lines = (f"| `{key}` | {default and f'`{default}`'} | {as_code(text)} |\n" for key, default, text in new)
            parts.append("| key | default | meaning |\n|---|---|---|\n" + "".join(lines))
        if shared := [f"`{row[0]}`" for row in rows if row in seen]:
            parts.append(f"As above: {', '.join(shared)}.\n" if new else "It takes the keys of `train`.\n")
        seen.update(rows)
    return "\n".join(parts)


def test_the_reference_is_in_step_with_the_code():
    assert (ROOT / "docs/reference.md").read_text() == reference()


def commands_in(text):
    blocks = "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL)).replace("\\\n", "").replace("$source", "mask")
    return re.findall(r"(?:(train|sample|eval)\.py|^jumpflow (\w+)) (.*)", blocks, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_valid_keys_and_links_lead_somewhere(page):
    text = page.read_text()
    for script, name, arguments in commands_in(text):
        command, requests = importlib.import_module(f"jumpflow.commands.{script or name}"), []
        words = [word for word in shlex.split(arguments, comments=True) if word != "..."]
        for_each_job(command.KEYS, words, requests.append, getattr(command, "OPERAND", None))
        assert requests
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower().replace("-", " ").replace(
            ".", ""
        )


@pytest.mark.parametrize("name", ["train", "sample", "eval"])
def test_the_help_fits_a_screen_has_valid_examples_and_leads_to_the_other_keys(cli, name):
    command, requests = importlib.import_module(f"jumpflow.commands.{name}"), []
    keys, short, whole = (
        [key for key, _, _ in entries(command.KEYS)],
        cli(name, "--help").out,
        cli(name, "-h", "all").out,
    )
    assert set(command.MAIN_KEYS) <= set(keys) and len(short.splitlines()) <= 50
    assert all(f"  {key}=" in whole for key in keys) and "seed=" in cli(name, "--help", "see").out
    for example in command.EXAMPLES:
        for_each_job(command.KEYS, shlex.split(example, comments=True), requests.append)
        assert example in short


def test_the_program_on_the_page_about_python_runs():
    program, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    Path("example.py").write_text(program)
    names = runpy.run_path("example.py")
    assert names["seen"].nats < names["unseen"].nats and names["sample"].text.startswith("the cat")


def snippets():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)


def test_the_program_with_its_own_loop_learns():
    Path("example.py").write_text(snippets()[-1])
    assert (runpy.run_path("example.py")["tokens"].diff() % 4 == 1).all()


@pytest.mark.parametrize(
    "key",
    [
        "flow.loss_function=my.py:reweighted",
        "flow.loss_function=my.py:Complementary",
        "model.architecture=my.py:Convolution",
        "flow.source_distribution=my.py:flattened_unigram",
    ],
)
def test_the_parts_on_the_page_about_extending_learn(cli, key):
    Path("my.py").write_text("from torch import nn\n" + "\n".join(snippets()[:-1]))
    assert losses(cli.train("run", key, "optim.n_iters=60"))[-1]["valid/nats_per_token"] < 2.6  # ln V is 3.1


def as_config_file(schema):
    """Every key with its default and its meaning, as YAML."""
    lines, group = [], ""
    for name, _, field in leaves(schema):
        own_group, _, key = name.rpartition(".")
        if own_group != group:
            lines += ["", f"{own_group}:"] if own_group else [""]
            group = own_group
        value = yaml.safe_dump([default_of(field)], default_flow_style=True).strip()[1:-1]
        setting = f"  {key}: {value}" if group else f"# {key}: {value}"  # a live one would hide an experiment's ???
        lines.append(f"{setting:38}  # {field.metadata['meaning']}")
    return "\n".join(lines) + "\n"


def test_the_tutorial_leads_from_a_text_to_a_table(cli, corpus):
    """Its files and commands as they are printed, but with a smaller model and fewer steps."""
    text = (ROOT / "docs/tutorial.md").read_text()
    text = re.sub(r"(optim.n_iters|training.eval_freq)=\d+", r"\1=2", text).replace("length=64", "length=32")
    Path("my.txt").write_text(corpus.read_text())
    for name, contents in re.findall(r"Save this as `(\S+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(re.sub(r" +[12]: .*\n", "", contents))  # and one seed
    for script, name, arguments in commands_in(text):
        cli(script or name, *shlex.split(arguments))
    rows = Path("table.md").read_text().replace("\\", "").splitlines()[2:4]
    assert {row.split()[1] for row in rows} == {"cross_entropy", "my_loss.py:late"}


def train_yaml():
    head = (ROOT / "configs/train.yaml").read_text().partition("\n\n")[0]
    return f"{head}\n\n{as_config_file(TrainConfig)}"


def test_the_config_file_shows_the_declared_defaults():
    text = (ROOT / "configs/train.yaml").read_text()
    written = {key: value for key, value in flatten(yaml.safe_load(text)).items() if key != "defaults"}
    assert text == train_yaml() and written == {
        key: value for key, value in defaults_of(TrainConfig).items() if "." in key
    }


if __name__ == "__main__":
    (ROOT / "configs/train.yaml").write_text(train_yaml())
    (ROOT / "docs/reference.md").write_text(reference())
