"""`jumpflow export`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ..config.arguments import Request
from ..config.fields import build
from ..config.inference import ExportConfig
from ..errors import UserError

KEYS = ExportConfig


def run(request: Request) -> None:
    config = build(ExportConfig, request.stated)
    if not config.work_dir or not config.output:
        raise UserError("Say what to export, and where to: work_dir=PATH output=FOLDER.")
    output = Path(config.output).expanduser()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists already. Choose a new folder, or delete that one.")

    import torch

    from ..checkpoints.exports import write_export
    from ..checkpoints.loading import load_checkpoint
    from ..reports.card import model_card

    checkpoint = load_checkpoint(config.work_dir)
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output.parent, prefix=".partial-") as aside:
        (folder := Path(aside, "export")).mkdir()
        write_export(checkpoint, config.weights, getattr(torch, config.dtype), folder)
        (folder / "README.md").write_text(model_card(checkpoint, config), encoding="utf-8")
        folder.rename(output)
    print(output)
