"""The approximate cache errs only as it says: other positions are seen as the block's first call saw them."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import randomised

import jumpflow
from jumpflow import flow
from jumpflow.errors import UserError
from jumpflow.model import DiT, Shape, Transformer

V = 5
PRESENT = torch.arange(12) < torch.tensor([[12], [7], [10]])


@pytest.mark.parametrize("guidance", [1.0, 2.0])
def test_where_nothing_goes_stale_it_gives_the_samples_of_whole_passes(guidance):
    network = randomised(DiT(Shape(V, 16, 1, 2, 8)), 0.25).double()
    start = flow.Sequences(
        torch.ones(3, 12).long(), PRESENT & (torch.arange(12) > torch.tensor([[0], [4], [1]])), PRESENT
    )
    path, sampler = flow.MixturePath(flow.MaskSource(V)), partial(flow.samplers.flow, kappas=[0, 0.3, 0.6, 1])

    def block_by_block(chain):
        for block in range(3):
            free = chain.free[chain.free // 4 == block]
            yield from sampler(replace(chain, free=free))

    cached, whole = (
        flow.sample(network, path, own, start, np.random.default_rng(0).spawn(3), guidance=guidance, **options)
        for own, options in ((sampler, {"approximate_cache": 4}), (block_by_block, {}))
    )
    assert cached.equal(whole) and len(cached.unique()) > 2


def test_the_network_gets_the_whole_rows_time():
    network, times = Transformer(Shape(V, 16, 1, 2, 8, time_conditioning=True)), []
    network.run = lambda view: times.append(view.t[0, -1].item()) or Transformer.run(network, view)
    start, sampler = flow.Sequences.of(torch.zeros(1, 40).long()), partial(flow.samplers.flow, kappas=[0, 0.5, 1])
    flow.sample(
        network, flow.MixturePath(flow.MaskSource(V)), sampler, start, [np.random.default_rng(0)], approximate_cache=20
    )
    assert times == [0, 0.25, 0.5, 0.75]


def test_it_works_with_prompts_and_does_not_depend_on_the_batch(trained):
    run, options = jumpflow.load(trained()), {"prompt": ["the <mask:9> the moon", "a dog"], "approximate_cache": 8}
    samples = run.sample(**options, num_samples=2, sampler="confidence")
    assert samples == run.sample(**options, num_samples=2, sampler="confidence", batch_size=1)
    assert samples[0].text.endswith(" the moon") and samples[2].text.startswith("a dog")


def test_what_cannot_work_is_refused(cli, trained):
    blocks = jumpflow.load(cli.train("blocks", "flow.block_size=4"))
    for run, options, reason in [
        (jumpflow.load(trained("uniform")), {"approximate_cache": 8}, "needs the mask source"),
        (blocks, {"approximate_cache": 8}, "has an exact cache"),
        (blocks, {"cuda_graph": True}, "a full-sequence model"),
        (jumpflow.load(trained(), device="cpu"), {"cuda_graph": True}, "needs a CUDA device"),
    ]:
        with pytest.raises(UserError, match=reason):
            run.sample(**options)
