"""A module's tensors, whichever of them are frozen, tied or buffers."""

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..flow.network import Network

State = dict[str, Tensor]


def tensors_of(module: nn.Module) -> State:
    """The parameters and the persistent buffers themselves. A tied one is listed once, under its first name."""
    by_identity: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise UserError(f"The {name} of {type(module).__name__} is no tensor, and cannot be saved. Use a buffer.")
        by_identity.setdefault(id(tensor), (name, tensor))
    return dict(by_identity.values())


def misfits(module: nn.Module, state: State) -> list[str]:
    """The names that only one of the two has, or that differ in shape."""
    expected, given = ({(name, tensor.shape) for name, tensor in each.items()} for each in (tensors_of(module), state))
    return sorted({name for name, _ in expected ^ given})


def assign(module: nn.Module, state: State, device: torch.device, dtype: torch.dtype, copy: bool) -> None:
    """Give the module the tensors of `state`: the very ones, unless `copy` is asked for or they must be converted.

    Its float32 parameters become `dtype`, but for the head of one of our networks, whose logits are drawn from. All
    else keeps the type that it was made with: a table of frequencies would not survive bfloat16. The tensor objects
    stay, and with them ties, hooks and what is frozen.

    A copy is for training, so frozen weights need none. Those that do not train are never widened to float32 if the
    module `keeps_narrow_weights`.
    """
    keeps_narrow = getattr(module, "keeps_narrow_weights", False)
    of_the_head = set(module.head.parameters()) if isinstance(module, Network) else set()
    for name, own in tensors_of(module).items():
        is_parameter = isinstance(own, nn.Parameter)
        may_change = copy and (own.requires_grad or not is_parameter)
        own_type = dtype if is_parameter and own.dtype == torch.float32 and own not in of_the_head else own.dtype
        if keeps_narrow and own_type == torch.float32 and not may_change and state[name].dtype.itemsize == 2:
            own_type = state[name].dtype
        values = state[name].detach().to(device, own_type, copy=may_change)
        if own.is_meta:
            torch.utils.swap_tensors(own, nn.Parameter(values, own.requires_grad))
        else:
            own.data = values


@torch.no_grad()
def restore(module: nn.Module, state: State, device: torch.device) -> None:
    """Give a new objective its saved tensors. A buffer may have changed its shape, or have been None at first."""
    own = tensors_of(module)
    for name, saved in state.items():
        if name in own:
            own[name].data = saved.to(device, own[name].dtype, copy=True)
            continue
        owner, _, attribute = name.rpartition(".")
        parent = dict(module.named_modules()).get(owner)
        if parent is None or attribute not in parent._buffers:
            raise UserError(f"flow.loss_function saved {name}, and lacks it when it is made anew. Make it in __init__.")
        setattr(parent, attribute, saved.to(device, copy=True))
