"""Record a release, for test_promises.py: its names, its keys, and small work directories that it wrote.

Run it with that release installed, from an empty scratch folder:  python record.py path/to/tests/released/VERSION
If the documented sampler or training loop has changed, copy it into that folder's programs/, and test it too.
"""

import importlib
import inspect
import json
import shutil
import sys
from pathlib import Path

import networkx
import numpy as np
import torch

import jumpflow
from jumpflow import flow
from jumpflow.cli import COMMANDS, main
from jumpflow.config.reference import entries

# What the user docs show: each name, with those of its members that they show.
DOCUMENTED = {
    "jumpflow": {
        **dict.fromkeys(["load", "train", "UserError"], ""),
        "Run": "sample stream score embed log_odds log_posterior",
        "Sample": "text tokens prompt label generated response calls reward effective_size "
        "value given conditions finish_reason",
        "Score": "nats stderr tokens nats_per_token bits_per_byte bound",
    },
    "jumpflow.flow.objectives.reinforcement": {"Rollouts": "rows responses rewards"},
    "jumpflow.harness": {"JumpflowLM": "__init__"},
    "jumpflow.model": {
        "Shape": "__init__ input_size",
        "Transformer": "__init__ encode forward with_inputs",
        "DiT": "__init__",
        "RelationalTransformer": "__init__",
    },
    "jumpflow.structures": {
        **dict.fromkeys(["Array", "Graph", "CannotEncode"], ""),
        "Example": "record where label given",
        "Structure": "fit read condition_rows encode decode encode_partial positions relations augment default_keys "
        "epochs text suffixes write draw",
    },
    "jumpflow.flow": {
        **dict.fromkeys(["total_loss", "row_losses", "position_logits", "estimate_bounds", "mean_and_stderr"], ""),
        **dict.fromkeys(["named_outputs", "sample", "stratified_levels", "needs", "Denoiser", "BlockDenoiser"], ""),
        **dict.fromkeys(["MaskSource", "TokenSource", "MixturePath", "Ask", "AskNext", "Loss"], "__init__"),
        "Batch": "x_1 levels rngs path step examples assigned noise noised_as",
        "Chain": "tokens free rng path masked revealed_share idle_step",
        "Draws": "tokens probability entropy top_two outputs",
        "Noised": "x_1 x_t t kappa rest weight at count with_inputs",
        "Objective": "inherits steps_a_batch forward before_step before_split",
        "Path": "schedule block_size masks mends gives_logits bounds start corrupt add_log_likelihood uncertain noise",
        "Schedule": "kappa time grid",
        "Scored": "x z kappa rest log_p_x log_p log_u log_u_x log_u_z",
        "Sequences": "tokens free present of",
    },
    "jumpflow.flow.samplers": dict.fromkeys(flow.samplers.__all__, ""),
}
SIZES = ["model.hidden_size=8", "model.n_blocks=2", "model.n_heads=2", "model.length=16", "model.cond_dim=4"]
RECIPE = [
    *("training.batch_size=8", "training.eval_tokens=128", "training.num_samples=1", "training.eval_freq=6"),
    *("training.device=cpu", "training.precision=float32", "training.keep_checkpoints=1"),
    *("optim.n_iters=12", "logging.log_freq=4"),
]
TEXT = [*SIZES, "data.train=text.txt", "data.tokenizer=char"]
ADAPTER = ["model.length=16", "model.lora_rank=2", "optim.optimizer=adamw", "flow.block_size=4", "flow.ar_weight=1"]
REWARD = "def vowels(responses):\n    return [sum(map(text.count, 'aeiou')) / 8 for text in responses]\n"
RECORDS = ["model.hidden_size=8", "model.n_blocks=2", "model.n_heads=2"]
# A kind of run that an earlier release has stored needs another only if the format has changed for it.
RUNS = {
    "mask": TEXT,
    "table": [*RECORDS, "data.structure=table", "data.train=table.csv", "flow.source_distribution=unigram"],
    "molecule": [*RECORDS, "data.structure=molecule", "data.train=molecules.csv", "data.conditions.size=vector"],
    "graph": [*RECORDS, "data.structure=graph", "data.train=graphs.g6"],
    "codebooks": [*RECORDS, "data.codebooks=true", "data.train=clips.npz", "data.conditions.track=aligned"],
    "metric": [*TEXT, "flow.path=metric", "flow.metric=embeddings.npy", "flow.sampling_steps=4"],
    "adapter": ["init_from=causal_lm", "data.train=text.txt", *ADAPTER],
    "reinforcement": [
        "experiment=rl",
        "init_from=whole/mask",
        "rl.reward=reward.py:vowels",
        "flow.options.group_size=2",
    ],
}
SCORED = {
    "table": {"kind": "x", "weight": 1.5, "day": "21.03.2024", "code": None},
    "molecule": "CCO",
    "graph": networkx.path_graph(3),
    "array": np.ones((3, 2), int),
}
STOP = 9  # between two lines of metrics
SWEEP = {"version": 1, "base": [*TEXT, *RECIPE], "grid": {"loss": {"a": [], "b": ["flow.loss_function=elbo"]}}}


def arguments(function):
    """Each argument as [name, kind, default]. The default is None if it has none."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def public_names():
    """Every documented name and member, with its arguments if it is a function."""
    names = {}
    for module, things in DOCUMENTED.items():
        for name, members in things.items():
            thing = getattr(importlib.import_module(module), name)
            fields = getattr(thing, "__dataclass_fields__", {})
            found = {
                f"{name}.{member}": None if member in fields else getattr(thing, member) for member in members.split()
            }
            for path, value in ({name: thing} | found).items():
                names[f"{module}.{path}"] = (
                    arguments(value) if inspect.isfunction(value) or inspect.ismethod(value) else None
                )
    return names


def config_keys():
    """Every command's keys, with their defaults."""
    schemas = {name: importlib.import_module(f"jumpflow.commands.{name}").KEYS for name in COMMANDS}
    return {name: {key: default for key, default, _ in entries(schema)} for name, schema in schemas.items()}


def behaviour(location):
    """A few posteriors and samples of a stored model. For records, a bound stands in for the posteriors."""
    run = jumpflow.load(location, device="cpu", trust_code=True)
    if run.config.data.has_records:
        (score,) = run.score([SCORED[run.config.data.structure]], draws=2)
        return {"posterior": [score.nats_per_token], "samples": [each.text for each in run.sample(num_samples=2)]}
    x_t = torch.arange(16).view(2, 8)
    if run.config.flow.source_distribution == "mask":
        x_t[:, ::2] = run.tokenizer.vocab_size
    options = {"sampler": "flow", "length": 16} if run.config.model.architecture == "decoder" else {}  # as in 0.2
    has_posterior = run.config.flow.path != "edit"
    return {
        "posterior": run.log_posterior(x_t, [0.2, 0.7])[:, ::2, :6].flatten().tolist() if has_posterior else [],
        "samples": [sample.tokens for sample in run.sample(prompt="the", num_samples=2, **options)],
    }


def write_records():
    """Returns the names of the files."""
    rng = np.random.default_rng(0)
    rows = [f"{'xyz'[n % 3]};{n % 7},5;{1 + n % 9:02}.03.2024;{'?' if n % 4 else '007'}\n" for n in range(40)]
    Path("table.csv").write_text("kind;weight;day;code\n" + "".join(rows).replace("01.03", "21.03"))
    Path("molecules.csv").write_text("smiles,size\n" + "CCO,3\nC=O,2\nC1CC1,3\nN#CC,3\n" * 10)
    graphs = (networkx.gnp_random_graph(3 + n % 2, 0.5, n) for n in range(40))
    Path("graphs.g6").write_bytes(b"".join(networkx.to_graph6_bytes(each, header=False) for each in graphs))
    np.savez("clips.npz", tokens=rng.integers(4, size=(40, 3, 2)), track=rng.normal(size=(40, 3, 2)))
    return ["table.csv", "molecules.csv", "graphs.g6", "clips.npz"]


def record(target):
    sys.path.append(str(Path(__file__).parents[1]))
    from support import losses, write_causal_lm, write_corpus

    from jumpflow.sweeps.grid import read_points

    files = [write_corpus(Path("text.txt"), lines=60), *write_records()]
    torch.manual_seed(0)
    write_causal_lm("causal_lm", "llama")
    Path("reward.py").write_text(REWARD)
    letters = set(Path("text.txt").read_text())
    np.save("embeddings.npy", np.random.default_rng(0).normal(size=(len(letters) + 1, 4)))
    expected = {}
    for name, keys in RUNS.items():
        main(["train", *RECIPE, *keys, f"work_dir=whole/{name}"])
        main(["train", *RECIPE, *keys, f"work_dir={name}", f"training.stop_at={STOP}"])
        main(["eval", f"work_dir={name}", "draws=2", "trust_code=true"])
        ended = {"metrics": losses(f"whole/{name}"), "posterior": behaviour(f"whole/{name}")["posterior"]}
        expected[name] = {"stored": behaviour(name), "ended": ended}
        shutil.copytree(name, target / name, ignore=shutil.ignore_patterns("step_*.pth", "__pycache__"))
    main(["export", "work_dir=mask", f"output={target / 'export'}"])
    for file in files:
        shutil.copy(file, target)
    (target / "sweep.yaml").write_text(json.dumps(SWEEP) + "\n")
    expected["sweep"] = [point.folder.name for point in read_points(target / "sweep.yaml", Path("sweep"))]
    for name, values in {"expected": expected, "names": public_names(), "keys": config_keys()}.items():
        entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
        (target / f"{name}.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
