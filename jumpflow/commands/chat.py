"""`jumpflow chat`."""

from ..config.arguments import Request
from ..config.fields import build
from ..config.inference import ChatConfig

KEYS = ChatConfig


def run(request: Request) -> None:
    config = build(ChatConfig, request.stated)
    config.path()

    from ..sampling.conversation import converse

    converse(config)
