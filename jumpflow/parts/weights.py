"""A module's tensors, whichever of them are frozen, tied or buffers."""

import torch
from torch import Tensor, nn

from ..errors import UserError

State = dict[str, Tensor]


def tensors_of(module: nn.Module) -> State:
    """The parameters and the persistent buffers themselves. A tied one is listed once, under its first name."""
    by_identity: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise UserError(f"The {name} of {type(module).__name__} is no tensor, and cannot be saved. Use a buffer.")
        by_identity.setdefault(id(tensor), (name, tensor))
    return dict(by_identity.values())


def cast(state: State, device: torch.device, dtype: torch.dtype, copy: bool = False) -> State:
    """Whole numbers, such as a buffer that counts, keep their type."""
    return {
        name: tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=copy)
        for name, tensor in state.items()
    }


def misfits(module: nn.Module, state: State) -> list[str]:
    """The names that only one of the two has, or that differ in shape."""
    expected, given = ({(name, tensor.shape) for name, tensor in each.items()} for each in (tensors_of(module), state))
    return sorted({name for name, _ in expected ^ given})


def assign(module: nn.Module, state: State) -> None:
    """Make the module hold the very tensors of `state`. What was tied stays tied, and what was frozen stays frozen."""
    replacements = {
        id(old): nn.Parameter(state[name], old.requires_grad) if isinstance(old, nn.Parameter) else state[name]
        for name, old in tensors_of(module).items()
    }
    under_every_name = {name: replacements[id(old)] for name, old in module.state_dict(keep_vars=True).items()}
    module.load_state_dict(under_every_name, assign=True)
