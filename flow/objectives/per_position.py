"""Objectives that are a sum over positions: any function of `Scored`, and the path's bounds."""

from torch import Tensor

from jumpflow.errors import UserError

from ..denoiser import Denoiser
from ..fused import other_leaves
from ..losses import total_loss
from ..requirements import needs
from ..terms import Scored, Term, elbo, generalized_kl
from .objective import Batch, Loss, Objective


class PerPosition(Objective):
    """The mean of `term` over the scored positions, or with `for_bound` its integral over κ, per token.

    A term that is an `nn.Module` has its parameters trained.
    """

    def __init__(self, term: Term, for_bound: bool = False) -> None:
        super().__init__()
        self.term, self.for_bound = term, for_bound

    def forward(self, network: Denoiser, batch: Batch) -> Loss:
        noised = batch.noise(for_bound=self.for_bound)
        term = self._checked_term if batch.step == 1 else self.term
        return Loss(total_loss(network, batch.path, noised, term), noised.count)

    def _checked_term(self, scored: Scored) -> Tensor:
        values = self.term(scored)
        if isinstance(values, Tensor) and set(other_leaves(values, scored)) - set(self.parameters()):
            raise UserError(
                "flow.loss_function uses a parameter that nothing would train or save. "
                "Make the loss a class, with the parameter as its attribute."
            )
        return values


@needs("elbo")
class ReversalBound(PerPosition):
    def __init__(self) -> None:
        super().__init__(elbo, for_bound=True)


@needs("flow_bound")
class FlowBound(PerPosition):
    def __init__(self) -> None:
        super().__init__(generalized_kl, for_bound=True)
