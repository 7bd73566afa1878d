"""Clips, whose frames have a token from each of a codec's K codebooks. A frame is one position of the network."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..errors import UserError
from .array import Array, integers
from .structure import GENERATE, GENERATE_PRESENT, check_length

USUAL_FRAMES = 1024  # by default, a longer clip is trained on in windows
MOST_CODEBOOKS = 64


class Codebooks(Array):
    """`shape` is the model's: its first axis is time, and its last the codebooks, each of which is a field.

    If some clips are shorter, it `pads`: the token 0 then fills the frames after a clip's end, and is learned
    as a text's EOS is. A clip is stored whole, without that padding.
    """

    default_keys: ClassVar = {"model.hidden_size": 128, "optim.n_iters": 3000, "training.num_samples": 4}

    def __init__(self, shape: Sequence[int], low: int, high: int, pads: bool) -> None:
        super().__init__(shape[:-1], low, high)
        self.whole_shape, self.pads, self.tokens_per_position = tuple(shape), pads, shape[-1]
        self.sizes, self.fields = [high - low + 1 + pads] * shape[-1], self.fields_of(math.prod(shape))

    @classmethod
    def fit(cls, records: Sequence[Any], levels: int | None = None, frames: int | None = None) -> dict[str, Any]:
        """`frames` is the model's length. By default it is the longest clip's, within a limit."""
        clips = [_unpadded(record) for record in records]
        frame, longest = clips[0].shape[1:], max(map(len, clips))
        if odd := [number for number, clip in enumerate(clips) if clip.shape[1:] != frame or not clip.size]:
            raise UserError(
                f"Record {odd[0] + 1} has the shape {list(clips[odd[0]].shape)}, and the first {list(clips[0].shape)}. "
                "A clip is [frames, codebooks], and only the frames may differ in number."
            )
        if frame[-1] > MOST_CODEBOOKS:
            raise UserError(
                f"The last axis has {frame[-1]:,} codebooks, and at most {MOST_CODEBOOKS} are taken. "
                "A clip is [frames, codebooks], so a codec's [codebooks, frames] must be transposed."
            )
        if frames is not None and (type(frames) is not int or frames < 1):
            raise UserError("data.options.frames must be a whole number, from 1 up.")
        frames = frames or min(longest, USUAL_FRAMES)
        check_length(frames * math.prod(frame[:-1]), f"A clip of {frames:,} frames")
        extremes = Array.fit([np.array([clip.min(), clip.max()]) for clip in clips], levels)
        return extremes | {"shape": [frames, *frame], "pads": any(len(clip) < frames for clip in clips)}

    def fields_of(self, count: int) -> np.ndarray:
        return np.arange(count) % self.tokens_per_position

    def _tokens(self, clip: np.ndarray) -> np.ndarray:
        if clip.shape[1:] != self.whole_shape[1:] or not clip.size:
            frame = ", ".join(map(str, self.whole_shape[1:]))
            raise UserError(f"the clip has the shape {list(clip.shape)}, and the model's have [frames, {frame}].")
        tokens = self.tokens_of(clip)
        return np.where(tokens == GENERATE, GENERATE, tokens + self.pads)

    def encode(self, record: Any) -> np.ndarray:
        if ((tokens := self._tokens(_unpadded(record))) == GENERATE).any():
            raise UserError("the clip has a cell of -1 within it, which marks a cell to generate. That is for given.")
        if not self.pads and len(tokens) < len(self.fields):
            raise UserError(f"the clip is shorter than {self.shape[0]:,} frames, which none was in training.")
        return tokens

    def encode_partial(self, given: Any) -> np.ndarray:
        """A clip with cells of −1 is inpainted, and keeps its length. One without any is a prefix, and is continued."""
        tokens, whole = self._tokens(integers(given)), np.full(len(self.fields), GENERATE)
        if len(tokens) > len(whole):
            raise UserError(f"the clip has {len(given):,} frames, and the model takes {self.shape[0]:,}.")
        whole[: len(tokens)] = tokens
        is_inpainted = self.pads and (tokens == GENERATE).any()
        return self.of_length(whole, len(tokens) // self.tokens_per_position) if is_inpainted else whole

    def of_length(self, tokens: np.ndarray, positions: int) -> np.ndarray:
        count, per_frame = positions * self.tokens_per_position, math.prod(self.whole_shape[1:])
        if not self.pads or count > len(tokens) or count % per_frame:
            return super().of_length(tokens, positions)
        if (tokens[count:] > 0).any() or (tokens[:count] == 0).any():
            raise UserError(f"the given clip does not fit its aligned conditions, which have {positions:,} frames.")
        return np.where(np.arange(len(tokens)) < count, np.where(tokens < 0, GENERATE_PRESENT, tokens), 0)

    def decode(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A clip ends at its first frame with padding."""
        frames = tokens.reshape(self.whole_shape) - self.pads
        return frames[: np.append((frames < 0).reshape(len(frames), -1).any(1), True).argmax()] + self.low

    def tidy(self, record: Any) -> np.ndarray:
        return _unpadded(record)

    def describe(self) -> str:
        return (
            f"The model takes {self.shape[0]:,} frames of {self.tokens_per_position} codebooks, "
            f"with values from {self.low:,} to {self.high:,}."
        )

    def write(self, records: Sequence[Any], suffix: str) -> bytes:
        """In one array, frames of −1 pad the shorter clips."""
        return super().write(records if suffix == ".jsonl" else list(map(self._padded, records)), suffix)

    def _padded(self, clip: np.ndarray) -> np.ndarray:
        return np.concatenate([clip, np.full((self.shape[0] - len(clip), *clip.shape[1:]), GENERATE)])

    def draw(self, figure: Any, records: Sequence[Any], real: Sequence[Any]) -> None:
        """Each clip's tokens, with time to the right and a row for each codebook."""
        shown = records[:8]
        figure.set_size_inches(8, 0.8 * len(shown))
        for axes, clip in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown, strict=True):
            axes.imshow(self._padded(clip).reshape(self.shape[0], -1).T, aspect="auto", interpolation="nearest")
            axes.set(xticks=[], yticks=[])


def _unpadded(record: Any) -> np.ndarray:
    """A clip without the frames of −1 at its end."""
    if (clip := integers(record)).ndim < 2:
        raise UserError(f"data.codebooks needs clips of shape [frames, codebooks], and one has {list(clip.shape)}.")
    return clip[: np.flatnonzero((clip != GENERATE).any(tuple(range(1, clip.ndim)))).max(initial=-1) + 1]
