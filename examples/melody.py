"""Music in the shape of MusicGen's: a codec's codebooks, conditioned on a description through T5 and on a chromagram.

python examples/melody.py runs/melody

The tunes are synthesised here, and the codec is a small residual quantiser of their spectra. With a real codec, its
codes take the place of `Codec.encode`, as [frames, codebooks]. It needs the extras `pretrained` and `plots`.
"""

import sys
import wave
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import jumpflow

RATE, WINDOW, HOP = 8000, 1024, 512  # samples per second, per spectrum and per frame
LOWEST, PITCHES = 60, 24  # two octaves from middle C, as MIDI numbers
HARMONICS = np.arange(1, 5)
TIMBRES = {  # the strength of each harmonic, and the words for it
    "flute": ([1, 0.12, 0.04, 0], ["a flute", "a soft, pure flute", "an airy whistle"]),
    "clarinet": ([1, 0.04, 0.7, 0.04], ["a clarinet", "a hollow, woody clarinet", "a square-wave synthesiser"]),
    "violin": ([1, 0.6, 0.45, 0.35], ["a violin", "bright bowed strings", "a buzzing fiddle"]),
    "oboe": ([0.5, 1, 0.25, 0.1], ["an oboe", "a nasal, reedy oboe", "a double reed"]),
}
PHRASES = ["{}", "a tune on {}", "a short melody, played by {}", "{} plays a few notes", "music for {}"]
NEW_PHRASES = ["a little song with {}", "{}, playing solo"]  # training never sees these


class Tune(NamedTuple):
    pitches: np.ndarray
    """[frames]."""
    timbre: str
    description: str

    @property
    def chromagram(self) -> np.ndarray:
        """[frames, 12]: the pitch class of each frame, without its octave."""
        return np.eye(12, dtype=np.float32)[self.pitches % 12]


def new_tune(rng: np.random.Generator, phrases: list[str]) -> Tune:
    """A random walk of notes, from 1.5 to 2.6 seconds long."""
    notes = np.abs((rng.integers(PITCHES) + rng.integers(-4, 5, 16).cumsum()) % (2 * PITCHES - 2) - PITCHES + 1)
    timbre = str(rng.choice(list(TIMBRES)))
    pitches = (LOWEST + notes).repeat(rng.integers(3, 8, 16))[: rng.integers(24, 41)]
    return Tune(pitches, timbre, str(rng.choice(phrases)).format(rng.choice(TIMBRES[timbre][1])))


def frequency(pitch: np.ndarray) -> np.ndarray:
    return 440 * 2 ** ((pitch - 69) / 12)


def synthesised(tune: Tune, rng: np.random.Generator) -> Tensor:
    """Frame i is centred on sample i·HOP. Each clip has its own loudness, and its own balance of harmonics."""
    pitches = tune.pitches.repeat(HOP)[HOP // 2 : -HOP // 2]
    phase = 2 * np.pi * frequency(pitches).cumsum() / RATE
    strengths = np.array(TIMBRES[tune.timbre][0]) * rng.uniform(0.8, 1.2, len(HARMONICS))
    sound = strengths @ np.sin(HARMONICS[:, None] * phase) / np.linalg.norm(strengths)
    return torch.from_numpy(rng.uniform(0.2, 0.4) * sound).float()


def spectra(sound: Tensor) -> Tensor:
    """[frames, frequencies], complex."""
    return torch.stft(sound, WINDOW, HOP, window=torch.hann_window(WINDOW), pad_mode="constant", return_complex=True).T


class Codec:
    """Each codebook quantises what the earlier ones have left of a frame's spectrum. They are fitted by k-means."""

    def __init__(self, sounds: list[Tensor], codebooks: int = 4, size: int = 128) -> None:
        rest, generator = torch.cat([spectra(sound).abs() for sound in sounds]), torch.Generator().manual_seed(0)
        self.centres = []
        for _ in range(codebooks):
            centres = rest[torch.randperm(len(rest), generator=generator)[:size]]
            for _ in range(12):
                nearest = torch.cdist(rest, centres).argmin(1)
                centres = centres.index_add(0, nearest, rest) / (1 + nearest.bincount(minlength=size))[:, None]
            self.centres.append(centres)
            rest = rest - centres[torch.cdist(rest, centres).argmin(1)]

    def encode(self, sound: Tensor) -> np.ndarray:
        """[frames, codebooks]."""
        rest, codes = spectra(sound).abs(), []
        for centres in self.centres:
            codes.append(torch.cdist(rest, centres).argmin(1))
            rest = rest - centres[codes[-1]]
        return torch.stack(codes, dim=1).numpy()

    def decode(self, codes: np.ndarray) -> Tensor:
        """The spectra have no phases, so Griffin and Lim's iteration finds some that fit."""
        sizes = sum(centres[own] for centres, own in zip(self.centres, codes.T, strict=True)).clamp_min(0)
        phases = 2 * torch.pi * torch.rand(sizes.shape, generator=torch.Generator().manual_seed(0))
        for _ in range(24):
            sound = torch.istft(torch.polar(sizes, phases).T, WINDOW, HOP, window=torch.hann_window(WINDOW))
            phases = spectra(sound).angle()
        return sound


def heard(sound: Tensor) -> tuple[np.ndarray, str]:
    """Each frame's pitch and the clip's timbre: those whose harmonics match the spectra best."""
    places = frequency(LOWEST + np.arange(PITCHES))[:, None] * HARMONICS * WINDOW / RATE
    peaks = torch.nn.functional.max_pool1d(spectra(sound).abs(), 3, stride=1, padding=1).numpy()
    templates = np.array([strengths / np.linalg.norm(strengths) for strengths, _ in TIMBRES.values()])
    matches = peaks[:, places.round().astype(int)] @ templates.T  # [frames, pitches, timbres]
    return LOWEST + matches.max(2).argmax(1), list(TIMBRES)[matches.max(1).sum(0).argmax()]


def accuracy(sounds: list[Tensor], tunes: list[Tune]) -> str:
    found = list(zip(map(heard, sounds), tunes, strict=True))
    frames = np.concatenate([(pitches - tune.pitches) % 12 == 0 for (pitches, _), tune in found])
    clips = [timbre == tune.timbre for (_, timbre), tune in found]
    return f"{frames.mean():.1%} of frames have the pitch class, and {np.mean(clips):.1%} of clips the timbre"


def conditions_of(tunes: list[Tune]) -> dict[str, Any]:
    return {"description": [tune.description for tune in tunes], "chroma": [tune.chromagram for tune in tunes]}


def write(folder: Path, sounds: list[Tensor], tunes: list[Tune]) -> None:
    """A .wav file for each, and their spectrograms. Red dots mark the asked pitch class, in both octaves."""
    from matplotlib.figure import Figure

    folder.mkdir(exist_ok=True)
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    for number, (axes, sound, tune) in enumerate(zip(figure.subplots(1, len(sounds)), sounds, tunes, strict=True)):
        with wave.open(str(folder / f"{number}-{tune.timbre}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((sound.clamp(-1, 1) * 32767).numpy().astype("<i2").tobytes())
        extent = (-0.5 * HOP / RATE, (len(tune.pitches) - 0.5) * HOP / RATE, 0, RATE / 2)
        axes.imshow(np.log1p(spectra(sound).abs().numpy().T), origin="lower", aspect="auto", extent=extent)
        for octave in (LOWEST, LOWEST + 12):
            axes.plot(np.arange(len(tune.pitches)) * HOP / RATE, frequency(octave + tune.pitches % 12), "r.", ms=2)
        axes.set(xlabel="seconds", ylabel="" if number else "Hz", ylim=(0, 3000))
        axes.set_title(tune.description, fontsize=8)
    figure.savefig(folder / "spectrograms.png", dpi=90)


def main(folder: str = "runs/melody", steps: int | str = 1000, seed: int | str = 0, count: int | str = 4000) -> None:
    rng = np.random.default_rng(int(seed))
    tunes = [new_tune(rng, PHRASES) for _ in range(int(count))]
    held_out = [new_tune(rng, NEW_PHRASES) for _ in range(len(tunes) // 20)]
    sounds = [synthesised(tune, rng) for tune in tunes]
    codec = Codec(sounds[:600])
    config = {
        "work_dir": folder,
        "data.codebooks": True,
        "data.conditions": {"description": "hf://google-t5/t5-small", "chroma": "aligned"},
        "optim.n_iters": int(steps),
        "training.batch_size": 32,
    }
    run = jumpflow.train(config, records={"tokens": [codec.encode(sound) for sound in sounds], **conditions_of(tunes)})

    through_codec = [codec.decode(codec.encode(synthesised(tune, rng))) for tune in held_out]
    print(f"Held-out tunes through the codec: {accuracy(through_codec, held_out)}.")
    for keys in ({"sampler": "flow"}, {"sampler": "coarse_to_fine"}, {"sampler": "coarse_to_fine", "guidance": 2}):
        samples = run.sample(conditions=conditions_of(held_out), num_samples=1, steps=32, **keys)
        sounds = [codec.decode(sample.value) for sample in samples]
        print(f"Samples with {keys}: {accuracy(sounds, held_out)}.")
    write(Path(folder) / "audio", sounds[:4], held_out[:4])


if __name__ == "__main__":
    main(*sys.argv[1:])
