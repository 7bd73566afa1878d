"""`jumpflow eval`."""

from ..config.arguments import Request
from ..config.fields import build, hints
from ..config.inference import EvalConfig, SampleOptions
from ..errors import UserError

KEYS = EvalConfig
EXAMPLES = (
    "work_dir=runs/text    # the ELBO of the run's validation data",
    "work_dir=runs/text data=test.txt target_stderr=0.005 output=result.json",
    "work_dir=runs/table metrics=table",
)
MAIN_KEYS = (
    *("work_dir", "data", "metrics", "output", "scores", "draws", "target_stderr", "max_tokens"),
    *("num_samples", "sampler", "steps", "judge", "seed", "batch_size"),
)
FOR_SAMPLES = set(hints(SampleOptions)) - {"seed", "batch_size", "steps", "chat", "system", "template_options"}
FOR_JUDGE = {"judge", "judge_batch_size"}
FOR_BOUNDS = {"draws", "target_stderr", "score_frame"}


def run(request: Request) -> None:
    config = build(EvalConfig, request.stated)
    config.path()
    judged, tasks = ["generative", "mauve"], config.task_metrics
    uses = [(FOR_SAMPLES, judged + tasks), (FOR_JUDGE, judged), (FOR_BOUNDS, ["elbo"]), ({"scores"}, ["elbo", *tasks])]
    for keys, users in uses:
        if config.wanted.isdisjoint(users) and (idle := sorted({name.split(".")[0] for name in request.stated} & keys)):
            raise UserError(
                f"{', '.join(idle)} would have no effect. Add {users[0]} to metrics, as in metrics=[elbo,generative]."
            )

    from ..evaluation.evaluate import evaluate

    evaluate(config, every_prompt="num_samples" not in request.stated)
