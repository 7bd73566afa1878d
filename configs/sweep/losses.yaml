# Two losses, one of them from a file, by three seeds. From the checkout:  jumpflow sweep configs/sweep/losses.yaml
version: 1
base: [model.hidden_size=64, model.length=64, optim.n_iters=300, training.eval_freq=50, training.num_samples=0]
grid:
  loss:
    plain: [flow.loss_function=cross_entropy]
    reweighted: ["flow.loss_function=examples/reweighted_loss.py:reweighted"]
  seed:
    0: [training.seed=0]
    1: [training.seed=1]
    2: [training.seed=2]
