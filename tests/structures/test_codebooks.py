"""Clips of codebooks: their lengths, their tracks, and the orders in which they are drawn."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import JOINT, SOURCES, Exact, assert_drawn_from
from support import ROOT

import jumpflow
from jumpflow import UserError, flow
from jumpflow.flow.sequences import TokenSequence

RNG = np.random.default_rng(0)
KEYS = {"data.codebooks": True, "data.conditions.note": "aligned", "model.hidden_size": 32, "model.n_blocks": 2}
KEYS |= {"training.batch_size": 32, "training.num_samples": 2}


def clip_of(notes):
    """The first codebook is the note, and the second follows from it."""
    return np.stack([notes, (np.array(notes) + 1) % 4], axis=1) + 2


def track_of(notes):
    return np.eye(4)[notes]


TUNES = [RNG.integers(4, size=RNG.integers(3, 10)) for _ in range(300)]
RECORDS = {"tokens": [*map(clip_of, TUNES)], "note": [*map(track_of, TUNES)]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Some clips are shorter than the model's six frames, and some longer."""
    keys = {"data.options.frames": 6, "optim.n_iters": 200, "work_dir": tmp_path_factory.mktemp("clips") / "run"}
    return jumpflow.train(KEYS | keys | {"training.eval_freq": 200}, records=RECORDS)


@pytest.mark.parametrize("sampler", ["flow", "coarse_to_fine", "margin"])
def test_a_clip_follows_its_track_and_has_its_length(run, sampler):
    tunes = [[0, 3, 1], [2, 2, 0, 1, 3, 3]]
    samples = run.sample(conditions={"note": [*map(track_of, tunes)]}, num_samples=1, temperature=0, sampler=sampler)
    assert [sample.value.tolist() for sample in samples] == [clip_of(notes).tolist() for notes in tunes]


def test_a_prefix_is_continued_and_a_span_is_inpainted(run):
    continued = [each.value for each in run.sample(given=clip_of([1, 2, 3]), num_samples=40)]
    assert all((clip[:3] == clip_of([1, 2, 3])).all() for clip in continued) and len({*map(len, continued)}) > 2
    holed = clip_of([1, 2, 3, 0])
    holed[1, 0] = holed[3, 1] = -1
    assert run.sample(given=holed, temperature=0)[0].value.tolist() == clip_of([1, 2, 3, 0]).tolist()
    (sample,) = run.sample(given=clip_of([1]), conditions={"note": track_of([1, 0, 2])}, num_samples=1, temperature=0)
    assert sample.value.tolist() == clip_of([1, 0, 2]).tolist()
    with pytest.raises(UserError, match="does not fit its aligned conditions"):
        run.sample(given=holed, conditions={"note": track_of([1, 2])})
    with pytest.raises(UserError, match="7 vectors, and the model has 6"):
        run.sample(conditions={"note": track_of([0] * 7)})


def test_every_frame_of_a_long_clip_is_scored_with_its_own_vector(run):
    notes = [0, 3, 1, 2, 2, 0, 1, 3, 3, 1]
    (score,) = run.score([clip_of(notes)], conditions={"note": [track_of(notes)]})
    assert score.tokens == 20 and score.nats_per_token < 0.1 and run.config.data.crop == "windows"
    with pytest.raises(UserError, match="record 1: the track has 3 vectors, and needs 10"):
        run.score([clip_of(notes)], conditions={"note": [track_of(notes[:3])]})


def test_the_last_window_of_a_long_clip_is_scored_without_padding_and_a_run_goes_on_with_other_clips():
    """No clip is shorter than the model, so training never shows it any padding."""
    clips = np.stack([clip_of([note] * 7) for note in range(4)] * 10)
    keys = {"data.codebooks": True, "data.options.frames": 4, "model.hidden_size": 16, "optim.n_iters": 60}
    first, rest = jumpflow.train(keys | {"work_dir": "run"}, records=clips).score([clips[0, :4], clips[0]])
    assert rest.tokens == 14 and rest.nats < first.nats + 1
    assert jumpflow.train({"init_from": "run", "optim.n_iters": 1}, records=clips[:20]).config.data.codebooks


def test_a_padded_archive_trains_as_the_lists_do_and_samples_read_back(cli):
    def padded(arrays, value):
        return np.stack([np.pad(own, ((0, 9 - len(own)), (0, 0)), constant_values=value) for own in arrays])

    keys = KEYS | {"optim.n_iters": 2}
    archive = {"tokens": padded(RECORDS["tokens"], -1), "note": padded(RECORDS["note"], np.nan)}
    runs = [jumpflow.train(keys | {"work_dir": name}, records=own) for name, own in (("a", RECORDS), ("b", archive))]
    torch.testing.assert_close(*(run.network.state_dict() for run in runs))
    np.savez("asked.npz", note=archive["note"][:3], tokens=np.where(np.arange(2), -1, archive["tokens"][:3]))
    cli("sample", "work_dir=a", "prompt_file=asked.npz", "num_samples=1", "output=clips.npy")
    assert (np.load("clips.npy")[..., 0] >= 0).sum(1).tolist() == [*map(len, TUNES[:3])]


@pytest.mark.parametrize(
    ("records", "keys", "message"),
    [
        (np.zeros((9, 5), int), {}, r"clips of shape \[frames, codebooks\]"),
        (np.zeros((9, 4, 100), int), {}, "must be transposed"),
        ([np.zeros((4, 2), int), np.zeros((4, 3), int)], {}, r"Record 2 has the shape \[4, 3\]"),
        (np.zeros((9, 4, 2), int), {"model.architecture": "transformer"}, "joins the tokens of a frame"),
        (np.zeros((9, 4, 2), int), {"data.structure": "graph"}, "is for arrays"),
    ],
)
def test_what_is_no_clip_is_rejected(records, keys, message):
    with pytest.raises(UserError, match=message):
        jumpflow.train({"data.codebooks": True} | keys, records=records)


def test_coarse_to_fine_finishes_a_codebook_before_the_next_and_keeps_the_distribution():
    """Each pair is a frame of two codebooks. With one step, only the cut between the two keeps it exact."""
    path, network = flow.MixturePath(SOURCES["mask"]), Exact("mask")
    frames = TokenSequence(np.zeros(400, int), np.ones(400, bool))

    def sampler(chain, steps):
        with_fields = flow.Chain(chain.tokens, chain.free, chain.rng, path, TokenSequence(*vars(frames).values()))
        with_fields.sequence.fields = np.arange(400) % 2
        yield from flow.samplers.coarse_to_fine(with_fields, path.schedule.grid(steps))

    start = flow.Sequences.padded([frames] * 10)
    drawn = flow.sample(network, path, partial(sampler, steps=1), start, np.random.default_rng(0).spawn(10))
    assert network.calls == [(10, 2000)] * 2
    assert_drawn_from(drawn.numpy().reshape(-1, 2), JOINT)


def test_the_melody_examples_ear_hears_what_was_played_through_its_codec():
    melody, rng = runpy.run_path(str(ROOT / "examples/melody.py")), np.random.default_rng(0)
    tunes = [melody["new_tune"](rng, melody["PHRASES"]) for _ in range(24)]
    sounds = [melody["synthesised"](tune, rng) for tune in tunes]
    codec = melody["Codec"](sounds, codebooks=2)
    for sound, tune in zip(sounds[:4], tunes, strict=False):
        pitches, timbre = melody["heard"](codec.decode(codec.encode(sound)))
        assert timbre == tune.timbre and (pitches == tune.pitches).mean() > 0.9
    melody["write"](Path("audio"), sounds[:2], tunes[:2])
    assert len([*Path("audio").glob("*.wav")]) == 2 and Path("audio/spectrograms.png").exists()
