"""One response, in pieces, as it is drawn."""

from collections.abc import Iterator, Sequence

from ..tokens.tokenizers import shared_start
from .choice import built_in_samplers
from .generate import Sampling, as_it_stands
from .samples import Sample


def pieces(sampling: Sampling) -> Iterator[str]:
    """Texts that join to the response of the only sample. Each comes once nothing can change it or the text before it.

    Where a drawn token may still change, or a particle may still lose, the response comes whole, at the end.
    """
    options, sent = sampling.options, ""
    tokens_stay = sampling.model.path.masks and sampling.sampler_name in built_in_samplers()
    tokens_stay = tokens_stay and not (options.eta or options.corrections or sampling.steering.particles > 1)
    for event in sampling.steps([0]):
        final = ""
        if isinstance(event, Sample):
            final, sampling.cut_off = event.response, int(event.finish_reason == "length")
        elif event and tokens_stay and (so_far := as_it_stands(event[0].requests[0]).written_out()[1]).startswith(sent):
            final = _without_open_end(so_far, sampling.stop)
        if len(final) > len(sent):
            yield final[shared_start(sent, final) :]
            sent = final
    sampling.warn_if_cut_off()


def _without_open_end(text: str, stops: Sequence[str]) -> str:
    """Leave out a character whose bytes are not all drawn yet, and what may turn out to start a stop string."""
    text = text.rstrip("\ufffd")
    starts = (size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
    return text[: len(text) - max(starts, default=0)]
