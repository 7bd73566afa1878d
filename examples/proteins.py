"""Fine-tune ESM-2 as a flow on proteins of your own, and redesign a span of another.

python examples/proteins.py proteins.fasta target.fasta 100 115
"""

import sys
from pathlib import Path

import jumpflow

ESM = "hf://facebook/esm2_t6_8M_UR50D"


def first_sequence(fasta: str) -> str:
    _, *lines = Path(fasta).read_text(encoding="utf-8-sig").split(">")[1].splitlines()
    return "".join("".join(lines).split()).upper().removesuffix("*")


def main(
    proteins: str, target: str, first: int | str, last: int | str, steps: int | str = 100, model: str = ESM
) -> None:
    """The span is from residue `first` to `last`, counted from 1."""
    sequence, start, end = first_sequence(target), int(first) - 1, int(last)
    if not 0 <= start < end <= len(sequence):
        sys.exit(f"The span must lie within 1 to {len(sequence)}.")
    config = {
        "experiment": "finetune",
        "init_from": model,
        "data": {"train": proteins, "crop": "random", "span_rate": 0.5, "condition_dropout": 0},
        "model.length": len(sequence) + 2,  # the target, between a BOS and an EOS
        "training": {"batch_size": 4, "eval_tokens": 4096, "num_samples": 0},
        "optim.n_iters": int(steps),
    }
    run = jumpflow.train(config)

    prompt = f"{sequence[:start]}<mask:{end - start}>{sequence[end:]}"
    designs = run.sample(prompt=prompt, num_samples=8, sampler="random_order", temperature=0.7)
    print(f"{sequence[start:end]}  the original; then each design, with its log-odds against that")
    for design in designs:
        mutant = ":".join(f"{sequence[i]}{i + 1}{new}" for i, new in enumerate(design.response, start))
        print(f"{design.response}  {run.log_odds(sequence, [mutant])[0]:+.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
