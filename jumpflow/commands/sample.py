"""`jumpflow sample`."""

from ..config.arguments import Request
from ..config.fields import build
from ..config.inference import SampleConfig

KEYS = SampleConfig
EXAMPLES = (
    "work_dir=runs/text num_samples=8 temperature=0.8",
    "work_dir=runs/text 'prompt=Return the<mask:3> of the file.' live=true",
    "work_dir=runs/table num_samples=1000 output=rows.csv",
)
MAIN_KEYS = (
    *("work_dir", "num_samples", "output", "prompt", "prompt_file", "given", "label", "length", "max_new_tokens"),
    *("sampler", "steps", "temperature", "top_p", "guidance", "seed", "batch_size", "live"),
)


def run(request: Request) -> None:
    config = build(SampleConfig, request.stated)
    config.path()

    from ..sampling.job import sample

    sample(config)
