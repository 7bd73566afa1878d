"""`jumpflow eval`."""

from ..config.arguments import Request
from ..config.fields import build, hints
from ..config.inference import EvalConfig, SampleOptions
from ..errors import UserError

KEYS = EvalConfig
FOR_SAMPLES = {*hints(SampleOptions), "judge", "judge_batch_size"} - {"seed", "batch_size", "steps"}
FOR_BOUNDS = {"draws", "target_stderr", "scores", "score_frame"}


def run(request: Request) -> None:
    config = build(EvalConfig, request.stated)
    config.path()
    for keys, users in ((FOR_SAMPLES, ["generative", "mauve"]), (FOR_BOUNDS, ["elbo"])):
        if config.wanted.isdisjoint(users) and (idle := sorted({name.split(".")[0] for name in request.stated} & keys)):
            raise UserError(
                f"{', '.join(idle)} would have no effect. Add {users[0]} to metrics, as in metrics=[elbo,generative]."
            )

    from ..evaluation.evaluate import evaluate

    evaluate(config)
