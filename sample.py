"""Sample from a trained model. It is the same as `jumpflow sample`, and --help lists the keys.

To follow a sampling step, read these files in order:

    flow/chains.py              what a sampler is: a generator that yields an `Ask`, and gets `Draws` back
    flow/samplers/markov.py     the `flow` sampler: one Euler step of the CTMC after another
    flow/paths/mixture.py       `Source.flow_step`: which positions jump, and so need the posterior
    flow/engine.py              `Engine.step`: one call of the network answers the asks of many sequences
    flow/draw.py                from the network's outputs to the posterior, and from that to tokens
"""

import sys

from jumpflow.cli import main

if __name__ == "__main__":
    main(["sample", *sys.argv[1:]])
