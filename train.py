"""Train a model. It is the same as `jumpflow train`, and --help shows the keys.

To follow a training step, read these files in order:

    jumpflow/training/learner.py    `Learner.step`: a batch, its loss, the gradient and the update
    flow/objectives/objective.py    `PerPosition`: noise the batch, and average a loss over its scored positions
    flow/paths/mixture.py           the noise, which is drawn from p_t(z | x)
    flow/losses.py                  the losses, and their sum over a batch
    model/transformer.py            the denoiser
"""

import sys

from jumpflow.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
