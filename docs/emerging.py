"""Draw the README's picture from one sample of a run:  python docs/emerging.py runs/quickstart"""

import sys
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from jumpflow.checkpoints.loading import load_checkpoint
from jumpflow.config.inference import SampleOptions
from jumpflow.sampling.generate import Sampling
from jumpflow.sampling.prompts import Prompt

model, frames = load_checkpoint(sys.argv[1]).ready(), []
options = SampleOptions(num_samples=1, length=40, sampler="random_order", temperature=0.7)
sampling = Sampling(model, options, [Prompt("Return the")])
sampling.watchers.append(lambda _, rows: frames.append(rows[0].tokens.copy()))
(sample,) = sampling

figure = Figure(figsize=(13, 1.4), layout="constrained")
for axes, share in zip(figure.subplots(1, 4), (0, 1 / 3, 2 / 3, 1), strict=True):
    frame, text = frames[round(share * (len(frames) - 1))], ""
    for now, token in zip(frame, sample.tokens, strict=True):
        piece = model.tokenizer.decode([token])
        text += piece if now == token else "".join(c if c.isspace() else "░" for c in piece)
    text = "\n".join(textwrap.fill(line, 44, break_on_hyphens=False) for line in text.split("\n"))
    axes.text(0.02, 0.95, text, family="monospace", size=8, va="top", parse_math=False, clip_on=True)
    axes.set(title=f"t = {share:.2f}", xticks=[], yticks=[], facecolor="#f6f8fa")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
