"""A loss of your own: cross-entropy that counts the nearly clean sequences for more, and the easy tokens for less.

python train.py flow.loss_function=examples/reweighted_loss.py:reweighted flow.options.focus=1
"""

from torch import Tensor

from jumpflow.flow import Scored


def reweighted(s: Scored, focus: float = 0.0) -> Tensor:
    """−(1/2 + κ)·(1 − p)^focus·log p at each position, [n], where p is the posterior of the clean token."""
    log_p = s.log_p_x
    difficulty = (1 - log_p.detach().exp()).clamp_min(0)
    return -(0.5 + s.kappa) * difficulty**focus * log_p
