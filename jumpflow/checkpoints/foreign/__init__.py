"""Other projects' checkpoints, read as ours. Each kind has a file, and a published one a line in `READERS`."""

from ..format import Checkpoint
from . import masked_lm, mdlm
from .published import Published

__all__ = ["Published", "read"]
READERS = {"mdlm": mdlm.read}  # by the model_type of config.json


def read(published: Published) -> Checkpoint:
    return READERS.get(published.config.get("model_type", ""), masked_lm.read)(published)
