"""Users' code: how it is named, kept and consented to, and what its mistakes look like."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from support import ROOT, assert_same_run, saved, snapshot, write_jsonl

import jumpflow

TRUST = "trust_code=true"
NETWORK = """
import os
from pathlib import Path
from torch import nn
from helpers.layers import table

Path("ran").touch()

class Net(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = table(vocab_size)

    def forward(self, x_t, t):
        from late import SCALE
        return SCALE * self.table(x_t)
"""
FILES = {
    "net.py": NETWORK,
    "late.py": "SCALE = 0.5",
    "helpers/__init__.py": "",
    "helpers/layers.py": "from torch import nn\nfrom .sizes import EXTRA\ntable = lambda v: nn.Embedding(v + EXTRA, v)",
    "helpers/sizes.py": "EXTRA = 1",
    "loss.py": "open('loss ran', 'w').close()\ndef f(s):\n    return -s.log_p_x",
}


def write(files, folder="my code"):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def forget():
    """As in a new process."""
    for name in [name for name in sys.modules if name.startswith("jumpflow_user_")]:
        del sys.modules[name]
    for marker in ("ran", "loss ran"):
        Path(marker).unlink(missing_ok=True)


@pytest.fixture
def run(cli):
    """A run in mid-training whose network and loss are the user's, after the user's files are gone."""
    write(FILES | {"unrelated.py": ""})
    cli.train(
        "run", "model.architecture=my code/net.py:Net", "flow.loss_function=my code/loss.py:f", "training.stop_at=4"
    )
    Path("my code").rename("elsewhere")
    forget()
    return Path("run")


def test_the_files_and_what_they_import_are_copied_so_that_the_run_can_move(cli, run):
    copies = {str(file.relative_to(run / "code")) for file in run.glob("code/**/*") if file.is_file()}
    assert copies == {f"{'flow.loss_function' if name == 'loss.py' else 'model.architecture'}/{name}" for name in FILES}
    shutil.copy(run / "checkpoints/checkpoint.pth", "alone.pth")
    cli("export", "work_dir=run", "output=export")
    assert not Path("ran").exists()
    expected = cli.spawn("sample", "work_dir=run", TRUST).out
    assert cli("sample", "work_dir=alone.pth", TRUST).out == cli("sample", "work_dir=export", TRUST).out == expected
    assert Path("ran").exists() and not Path("loss ran").exists()


def test_nothing_is_imported_without_consent_and_the_refusal_names_the_files(cli, run):
    from jumpflow.harness import JumpflowLM

    cli("export", "work_dir=run", "output=export")
    shutil.copy(run / "checkpoints/checkpoint.pth", "alone.pth")
    shutil.copytree(run, "unsaved", ignore=shutil.ignore_patterns("checkpoints", "train.log"))
    config = Path("run/.hydra/config.yaml")
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"trust_code": True}))
    before = snapshot(run)
    for location in ("run", "export", "alone.pth"):
        commands = [[name, f"work_dir={location}"] for name in ("sample", "eval", "frontier")]
        commands += [[name, f"init_from={location}"] for name in ("train", "prepare")]
        for command in commands:
            message = cli.error(*command)
            assert TRUST in message and "net.py" in message and "helpers/sizes.py" in message
        for opening in (jumpflow.load, JumpflowLM, lambda path: jumpflow.load(path, trust_code="no")):
            with pytest.raises(jumpflow.UserError, match="trust_code=True"):
                opening(location)
    for folder in ("run", "unsaved"):
        assert f"{folder}/code/flow.loss_function/loss.py" in cli.error("train", f"work_dir={folder}")
    assert "net.py" in cli.error("train", "work_dir=run", "flow.loss_function=elsewhere/loss.py:f")
    cli("report", "run")
    assert not Path("ran").exists() and not Path("loss ran").exists() and snapshot(run) == before


def test_consent_is_not_remembered(cli, run):
    output = cli("train", "work_dir=run", TRUST, "training.stop_at=6")
    assert f"work_dir=run {TRUST}" in output.err and not saved(run)["config"]["trust_code"]
    assert TRUST in cli.error("train", "work_dir=run")


def test_a_stored_loss_needs_no_consent_to_sample_or_score(cli):
    write(FILES)
    cli.train("run", "flow.loss_function=my code/loss.py:f")
    forget()
    assert cli.sample("run") and cli.evaluate("run", "draws=2") and not Path("loss ran").exists()
    cli("train", "init_from=run", "flow.loss_function=elbo", "optim.n_iters=1")
    assert not Path("loss ran").exists()


def test_naming_the_parts_is_consent_and_a_resume_follows_their_contents(cli, run):
    named = ["model.architecture=elsewhere/net.py:Net", "flow.loss_function=elsewhere/loss.py:f"]
    write({"helpers/sizes.py": "EXTRA = 1  # edited"}, "elsewhere")
    assert "model.architecture (the contents of its files)" in cli.error("train", "work_dir=run", *named)
    cli("train", "init_from=run", *named, "optim.n_iters=1")
    write(FILES, "elsewhere")
    cli("train", "work_dir=run", *named)
    assert_same_run(run, cli.train("whole", *named))


def test_an_edited_copy_is_neither_run_nor_offered_for_reading(cli, run):
    (run / "code/model.architecture/net.py").write_text("raise SystemExit")
    assert "(in the checkpoint" in cli.error("sample", "work_dir=run")
    assert "differs from the code in the checkpoint" in cli("sample", "work_dir=run", TRUST).err


def test_two_runs_in_one_process_keep_their_own_helpers(cli):
    for extra in (1, 2):
        write(FILES | {"helpers/sizes.py": f"EXTRA = {extra}", "late.py": f"SCALE = {extra - 1}"}, f"code{extra}")
        cli.train(f"run{extra}", f"model.architecture=code{extra}/net.py:Net")
    sizes = [len(jumpflow.load(f"run{extra}", trust_code=True).network.table.weight) for extra in (1, 2, 1)]
    assert sizes == [sizes[0], sizes[0] + 1, sizes[0]]
    networks = [jumpflow.load(f"run{extra}", trust_code=True).network for extra in (1, 2)]
    assert [bool(network(torch.tensor([[1]]), None).any()) for network in networks] == [False, True]


def test_a_module_is_copied_if_it_lies_here_and_needs_consent_even_if_it_is_installed(cli):
    write({"__init__.py": "", "losses.py": FILES["loss.py"]}, "mine")
    cli.train("run", "flow.loss_function=mine.losses:f", "model.architecture=jumpflow.model:DiT", "training.stop_at=4")
    shutil.rmtree("mine")
    assert "jumpflow.model:DiT, in an installed module" in cli.error("sample", "work_dir=run")
    cli.spawn("train", "work_dir=run", TRUST)
    assert_same_run("run", cli.train("whole", "model.architecture=dit"))


@pytest.mark.parametrize(
    ("key", "name"), [("model.architecture", "../evil.py"), ("model.architecture", "/evil.py"), ("../..", "evil.py")]
)
def test_stored_code_cannot_lead_out_of_its_folder(cli, run, key, name):
    torch.save(saved(run) | {"code": {key: {name: ""}}}, "bad.pth")
    assert "damaged" in cli.error("export", "work_dir=bad.pth", "output=out/export")
    assert not list(Path().rglob("evil.py"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_file_is_read_as_python_reads_it(cli, encoding):
    header = "# coding: latin-1\r\n" if encoding == "latin-1" else ""
    text = f"{header}def f(s):\r\n    return -len('é') * s.log_p_x\r\n".encode(encoding)
    Path("my.py").write_bytes(text)
    cli.train("run", "flow.loss_function=my.py:f", "training.stop_at=4")
    cli("train", "work_dir=run", TRUST)
    assert_same_run("run", cli.train("whole"))
    assert Path("run/code/flow.loss_function/my.py").read_bytes() == text


MISTAKES = """
import numpy as np, torch
from torch import nn
from jumpflow import flow
from jumpflow.model import Transformer

NUMBER = 3
scale = nn.Parameter(torch.ones(()))
def fine(s): return -s.log_p_x
def mean(s): return -s.log_p_x.mean()
def constant(s): return s.kappa
def stray(s): return -scale * s.log_p_x
def wanting(s, alpha): return -s.log_p_x
def opening(s): return open("no such table")
def dividing(s): return 1 / 0

class Bare(flow.Objective):
    def forward(self, network, batch): return flow.total_loss(network, batch.path, batch.noise(), fine)
class ByRow(flow.Objective):
    def forward(self, network, batch): return flow.Loss(flow.row_losses(network, batch.path, batch.noise(), fine), 1)
@flow.needs("masks")
class ForMasks(Bare): pass

class Net(nn.Module):
    def __init__(self, vocab_size, extra=0):
        super().__init__()
        self.table = nn.Embedding(vocab_size + 1, vocab_size + extra)
    def forward(self, x_t, t): return self.table(x_t)
class Timeless(Net):
    def forward(self, x_t): return self.table(x_t)
class Unpicked(Net):
    head = nn.Identity()
    def encode(self, tokens, t, at, free, present): return self.table(tokens)

class Ignored(Transformer):
    def forward(self, x_t, t): return 1 / 0
class Forgetful(flow.Objective):
    def __init__(self, reference): super().__init__()
class Late(Bare):
    def before_step(self, step, ema): self.teacher = nn.Linear(2, 2)
class Learning(flow.Polynomial):
    def __init__(self): self.weight = scale

class Short(flow.Schedule):
    def kappa(self, t): return t / 2
class Wavy(flow.Schedule):
    def kappa(self, t): return t + np.sin(4 * np.pi * t) / 4
class Unmatched(flow.Schedule):
    def kappa(self, t): return t**2
    def time(self, kappa): return kappa

def returning(chain): return None
def lazy(chain): yield flow.Ask(chain.free[:1], 0.0)
def tupled(chain): yield chain.free, 0.0
def beyond(chain): yield flow.Ask(chain.free + 1, 0.0)
def overwriting(chain): chain.tokens[:] = (yield flow.Ask(chain.free[:1], 0.0)).tokens + 1
def missing(chain): yield open("no such table")
"""


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("flow.loss_function=none.py:f", "flow.loss_function=none.py:f: there is no file none.py"),
        ("flow.loss_function=no.such:f", "flow.loss_function=no.such:f: there is no module no"),
        ("flow.loss_function=my.py", "or FILE.py:NAME"),
        ("flow.loss_function=my.py:fin", "my.py has no fin. It has: fine, mean"),
        ("flow.loss_function=my.py:NUMBER", "neither a function nor a class"),
        ("flow.loss_function=my.py:wanting", "Set flow.options.alpha"),
        ("flow.loss_function=my.py:fine flow.options.alpha=1", "flow.options.alpha would have no effect"),
        ("flow.loss_function=my.py:wanting flow.options.alhpa=1", "Did you mean flow.options.alpha?"),
        ("flow.options.alpha=1", "flow.options.alpha would have no effect"),
        ("model.options.depth=1", "model.options.depth would have no effect"),
        ("flow.scheduler_type=cosine flow.exponent=2", "flow.exponent would have no effect"),
        ("flow.loss_function=my.py:ForMasks flow.source_distribution=uniform", "ForMasks needs the mask source"),
        ("flow.scheduler_type=my.py:Short", "not from 0 to 0.5"),
        ("flow.scheduler_type=my.py:Wavy", "never fall"),
        ("flow.scheduler_type=my.py:Unmatched", "inverse"),
        ("flow.scheduler_type=my.py:Bare", "flow.scheduler_type=my.py:Bare must give a Schedule"),
        ("model.architecture=my.py:Ignored", "would never run"),
        ("flow.loss_function=my.py:Forgetful", "keeps `reference`"),
        ("flow.scheduler_type=my.py:Learning", "nothing would train"),
        ("flow.path=my.py:fine", "derived from jumpflow.flow.Path"),
        (f"flow.path={ROOT}/examples/path.py:FrequentFirst flow.block_size=4", "flow.block_size would have no effect"),
        (f"flow.path={ROOT}/examples/path.py:FrequentFirst flow.source_distribution=uniform", "no effect"),
        ("model.architecture=my.py:Timeless", "must have forward(x_t, t)"),
        ("model.architecture=my.py:Net flow.block_size=4", "needs a network that can hide"),
        ("model.architecture=my.py:Net model.activation_checkpointing=true", "`blocks`"),
        ("model.architecture=my.py:Net model.options.vocab_size=3", "model.options.vocab_size is not free"),
        ("model.architecture=my.py:Net data.train=a.jsonl data.label_column=kind", "takes no labels"),
    ],
)
def test_a_part_that_cannot_work_is_refused_in_one_line_before_any_folder_is_made(cli, keys, expected):
    Path("my.py").write_text(MISTAKES)
    write_jsonl("a.jsonl", [{"text": "a dog", "kind": "x"}] * 30)
    message = cli.error("train", *cli.small, "work_dir=run", *keys.split())
    assert expected in message and "\n" not in message and not Path("run").exists()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("flow.loss_function=my.py:mean", "for each position, of shape [n=68], not shape []"),
        ("flow.loss_function=my.py:constant", "no gradient"),
        ("flow.loss_function=my.py:stray", "nothing would train"),
        ("flow.loss_function=my.py:Bare", "must give a jumpflow.flow.Loss"),
        ("flow.loss_function=my.py:Late", "a resume would lack it"),
        ("flow.loss_function=my.py:ByRow", "scalar"),
        ("model.architecture=my.py:Net model.options.extra=1", "V=21], not shape [8, 16, 22]"),
        ("model.architecture=my.py:Unpicked", "encode must give hidden states"),
    ],
)
def test_a_wrong_output_names_its_key_and_the_mended_file_then_trains_in_the_same_folder(cli, keys, expected):
    Path("my.py").write_text(MISTAKES)
    message = cli.error("train", *cli.small, "work_dir=run", *keys.split())
    assert expected in message and keys.partition("=")[0] in message and "\n" not in message
    Path("my.py").write_text(
        mended := MISTAKES + "mean = constant = stray = Bare = Late = ByRow = fine\nUnpicked = Net\n"
    )
    assert saved(cli.train("run", keys.split()[0], *[word[:-1] + "0" for word in keys.split()[1:]]))["step"] == 8
    assert next(Path("run/code").rglob("my.py")).read_text() == mended


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("sampler=none.py:f", "sampler=none.py:f: there is no file"),
        ("sampler=my.py:f", "my.py has no f"),
        ("sampler=my.py", "FILE.py:NAME"),
        ("sampler=my.py:lazy options.depth=1", "no use for options.depth"),
        ("sampler=my.py:returning", "sampler must be a generator"),
        ("sampler=my.py:tupled", "sampler must yield an Ask"),
        ("sampler=my.py:beyond", "indices from 0 to 31"),
        ("sampler=my.py:lazy", "ended with 32 position(s) masked"),
        ("sampler=my.py:overwriting prompt=é", "changed a given token"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused_in_one_line(cli, trained, keys, expected):
    Path("my.py").write_text(MISTAKES)
    assert expected in cli.error("sample", f"work_dir={trained()}", *keys.split())


def test_an_error_in_the_users_code_keeps_its_traceback(cli, trained):
    write({"my.py": MISTAKES, "broken.py": "def f(:", "wanting.py": "import no_such_package"}, ".")
    cases = {
        "my.py:opening": FileNotFoundError,  # of a kind that is otherwise shown in one line
        "my.py:dividing": ZeroDivisionError,
        "wanting.py:f": ModuleNotFoundError,
    }
    for name, kind in cases.items():
        with pytest.raises(kind) as raised:
            cli("train", *cli.small, f"flow.loss_function={name}")
        assert Path(name.partition(":")[0]).absolute() in [entry.path for entry in raised.traceback]
    with pytest.raises(SyntaxError, match=r"broken\.py"):
        cli("train", *cli.small, "flow.loss_function=broken.py:f")
    with pytest.raises(FileNotFoundError):
        cli("sample", f"work_dir={trained()}", "sampler=my.py:missing")


def test_a_size_that_the_network_does_not_take_gets_a_warning(cli):
    Path("my.py").write_text(MISTAKES)
    assert "no argument for model.hidden_size" in cli("train", *cli.small, "model.architecture=my.py:Net").err


def test_a_samplers_entry_reads_numbers_as_the_command_line_does(cli, trained):
    Path("shown.py").write_text("def show(chain, rate, name):\n    print(repr(rate), repr(name))\n    yield from ()\n")
    Path("entry.yaml").write_text("function: shown.py:show\nsource: [mask]\noptions: {rate: 1e-3, name: '1e-3'}\n")
    output = cli("sample", f"work_dir={trained('uniform')}", "sampler=entry.yaml", "num_samples=1")
    assert "0.001 '1e-3'" in output.out and "has source, which no sampler entry uses" in output.err


def test_a_loss_that_is_infinite_or_has_the_wrong_sign_is_pointed_to(cli):
    Path("my.py").write_text("def endless(s):\n    return -s.log_p_x / 0\ndef upside_down(s):\n    return s.log_p_x\n")
    assert "cause in the loss" in cli.error("train", *cli.small, "work_dir=a", "flow.loss_function=my.py:endless")
    longer = [*cli.small, "optim.n_iters=60"]
    assert "the loss's sign" in cli("train", *longer, "work_dir=b", "flow.loss_function=my.py:upside_down").err
    assert "the loss's sign" not in cli("train", *longer, "work_dir=c").err
