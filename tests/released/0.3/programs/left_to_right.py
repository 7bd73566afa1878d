"""A sampler of your own: reveal the masks from left to right, a few at a time.

python sample.py work_dir=runs/quickstart sampler=examples/sampler.py:left_to_right options.stride=2
"""

from collections.abc import Generator

from jumpflow.flow import Ask, Chain, Draws, needs


@needs("masks")
def left_to_right(chain: Chain, stride: int = 1) -> Generator[Ask, Draws, None]:
    while len(masked := chain.masked()):
        positions = masked[:stride]
        draws = yield Ask(positions, kappa=1 - len(masked) / len(chain.free))
        chain.tokens[positions] = draws.tokens
