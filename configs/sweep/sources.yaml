# Two sources by two losses, on the default corpus:  jumpflow sweep configs/sweep/sources.yaml
version: 1
base: [optim.n_iters=100]
grid:
  source:
    mask: [flow.source_distribution=mask]
    uniform: [flow.source_distribution=uniform]
  loss:
    ce: [flow.loss_function=cross_entropy]
    elbo: [flow.loss_function=elbo]
resources:
  default:
    ranks: 1
    slurm: {time: 30, cpus_per_task: 2}
