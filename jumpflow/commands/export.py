"""`jumpflow export`."""

from pathlib import Path

from ..config.arguments import Request
from ..config.fields import build
from ..config.inference import ExportConfig
from ..errors import UserError
from ..system.atomic import creating_folder, write_text
from ..system.console import print_path

KEYS = ExportConfig


def run(request: Request) -> None:
    config = build(ExportConfig, request.stated)
    if not config.work_dir or not config.output:
        raise UserError("Say what to export, and where to: work_dir=PATH output=FOLDER.")
    output = Path(config.output).expanduser()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} exists already. Choose a new folder, or delete that one.")

    import torch

    from ..checkpoints.exports import write_export
    from ..checkpoints.loading import load_checkpoint
    from ..reports.card import model_card

    checkpoint = load_checkpoint(config.work_dir)
    with creating_folder(output) as folder:
        write_export(checkpoint, config.weights, getattr(torch, config.dtype), folder)
        write_text(folder / "README.md", model_card(checkpoint, config))
    print_path(output)
