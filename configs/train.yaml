# The keys of `jumpflow train`, with their defaults. They are declared, typed and checked in jumpflow/config/,
# and a test holds this file equal to that. A value that you change here counts as if every command stated it.
# Each group chooses a preset of keys, and later ones win.
defaults:
  - _self_
  - unstated                            # sets the values below aside, as defaults must yield to a stored run's
  - corpus: null                        # as an experiment chooses them, with `override /model: mini`
  - model: null
  - experiment: null
  - corpus@chosen.data: null            # as the command line chooses them, with `model=mini`
  - model@chosen.model: null

# work_dir: null                        # The run's folder (default: a new one under runs/). An existing run resumes.
# init_from: null                       # Start at step 0 from this checkpoint's weights, architecture and tokenizer.

data:
  text_column: null                     # The column of text, responses or token ids (default: text).
  prompt_column: null                   # A column of prompts. They are given: only the text is noised and scored.
  label_column: null                    # A column of class labels.
  split_by: null                        # What a document is in a text file (default: file).
  encoding: null                        # The encoding of files (default: UTF-8).
  unquoted: null                        # Quotes in a CSV or TSV file are plain text, and enclose no cells.
  clean: null                           # Undo a benchmark's own tokenization.
  keep_blank: null                      # Keep blank documents, as the WikiText papers do (default: skip them).
  config: null                          # The configuration of a hub data set.
  revision: null                        # The revision of a hub data set.
  split: null                           # The split to read, of a hub data set or saved folder (default: train).
  valid_split: null                     # The split to read for validation (default: validation).
  max_documents: null                   # Read no more documents than this.
  max_tokens: null                      # Stop reading once this many tokens are stored.
  conversations: null                   # Read a table as chat data (default: if it is that, and has no text column).
  train: stdlib                         # A preset, file, folder, glob or hub id; or a [list] of them to mix.
  weights: null                         # Each training corpus's share of the sequences (default: by size).
  valid: null                           # Validation data, or a [list] (default: hold out part of data.train).
  holdout: null                         # The share to hold out (default: 0.1), or N for the last N documents.
  corpora: {}                           # Named corpora: data.corpora.NAME.path=..., with reading keys of their own.
  tokenizer: bpe                        # bytes, char, smiles, bpe (trained on the corpus), ids (already tokens), a hub name or a path.
  vocab_size: null                      # The size of the vocabulary, for bpe (default: 1024) and ids.
  eos_id: null                          # The id that ends a document, for data.tokenizer=ids.
  allow_unknown: false                  # Let a tokenizer replace what it cannot represent by its unknown token.
  rows: null                            # Documents joined by EOS; that between BOS and EOS; or one per sequence (the default with conditions, conversations, proteins, molecules and the rows of a matrix).
  score_frame: false                    # Noise and score the BOS and EOS of wrapped sequences too, as MDLM does.
  crop: null                            # What is trained on of a document that outgrows model.length: all of it, in windows (the default); or one window per epoch, at its start or at random.
  min_length: null                      # Leave out documents of fewer tokens.
  max_length: null                      # Leave out documents of more tokens.
  prefix_rate: 0.0                      # The share of sequences in which a prefix is given (0.1 for text, without masks).
  span_rate: 0.0                        # The share with only a few spans not given (without masks 0.1, or 0.3 for records).
  condition_dropout: 0.1                # How often what is given is blanked, for guidance.
  cache_dir: null                       # Where tokens are cached (default: $JUMPFLOW_CACHE or ~/.cache/jumpflow).
  num_workers: null                     # Threads that tokenize (default: all cores).
  source_column: null                   # With flow.path=edit, a column of texts that the flow starts from.
  label_bins: null                      # Turn numeric labels into the classes 0, 1, ...: N of equal size, or by a [list] of edges.
  label_edges: null                     # The edges that label_bins came to. The run fills them in.
  prompt_format: null                   # How a prompt and its response are joined: as one text, by an EOS, or in the chat template (default: chat for conversations, as init_from was trained, plain for a pretrained decoder, and else separator).
  structure: text                       # What a record is. Any but text brings defaults of its own.
  options: {}                           # How a structure is fitted, as in data.options.categories=[zip].
  conditions: {}                        # Columns to condition on: data.conditions.COLUMN=vector, aligned, sequence, a text encoder as hf://owner/name or a folder, or FILE.py:NAME.
  codebooks: false                      # The last axis of an array holds codebooks, whose tokens share a position.

model:
  architecture: transformer             # Ours, ours for records, the DiT of published checkpoints, or a pretrained model (set by init_from).
  length: 128                           # Tokens in a sequence. Unless it is set, a pretrained decoder takes what its longest document needs.
  hidden_size: 128                      # The width.
  n_blocks: 2                           # The depth.
  n_heads: 4                            # Attention heads.
  cond_dim: 128                         # The width of the time embedding.
  dropout: 0.0                          # Dropout on each block's two outputs.
  time_conditioning: null               # Give the network the time (default: unless the source is mask).
  predicts_posterior: false             # The logits are the posterior's own, as in Meta's example: no copy term.
  compile: null                         # Use torch.compile in training (default: on CUDA).
  activation_checkpointing: false       # Recompute each block in the backward pass, to save memory.
  options: {}                           # Further arguments for a network of your own: model.options.NAME=VALUE.
  lora_rank: null                       # Freeze a pretrained model, and train an adapter of this rank.

flow:
  source_distribution: mask             # The noise that a mixture starts from.
  loss_function: cross_entropy          # The training loss.
  scheduler_type: polynomial            # The schedule κ(t).
  exponent: 1.0                         # n in the polynomial schedule tⁿ.
  sampling_steps: null                  # The default for steps, in sampling.
  block_size: null                      # Model a sequence left to right, in blocks of this many tokens.
  distillation_rounds: 0                # Distil init_from, halving its steps so often, to sampling_steps.
  path: mixture                         # The probability path.
  uniform_share: 0.2                    # The hybrid source's share of random tokens, half-way.
  metric: index                         # The metric path's distance: index, or a .npy file with each token's embedding.
  options: {}                           # Further arguments for a loss, schedule, source or path of your own: flow.options.NAME=VALUE.
  ar_weight: 0.0                        # With blocks, also train the model to be autoregressive, at this weight.

training:
  batch_size: 16                        # Sequences in a step, over all ranks.
  micro_batch_size: null                # Sequences on a device at once (default: its whole share).
  seed: 0                               # Fixes the initial weights, the data order and the noise.
  ema_decay: 0.9999                     # The limit that the EMA's decay warms up to.
  snapshot: 600                         # Steps between checkpoints.
  keep_checkpoints: 3                   # How many numbered checkpoints to keep, beside the best.
  eval_freq: 600                        # Steps between validations. 0 turns validation off.
  eval_tokens: 16384                    # Validate on about this many tokens of each set (null: all).
  eval_draws: 4                         # Network passes over each validation sequence.
  num_samples: 2                        # Samples to write at each validation.
  perplexity_freq: 0                    # Steps between measures of generative perplexity. 0 turns them off.
  perplexity_samples: 16                # Samples for each of those measures.
  judge: openai-community/gpt2-large    # The causal language model that scores those samples.
  patience: null                        # Stop after this many validations with no new best.
  stop_at: null                         # Save and stop at this step, leaving the schedule as it is.
  device: null                          # cpu, cuda or mps (default: the best that is there).
  precision: null                       # Default: bfloat16 where it is the faster.
  strategy: ddp                         # Replicate the model over the ranks, or shard it.
  metrics: null                         # A task metric for each validation, or a [list].
  metric_samples: 128                   # Samples for those metrics, and at most one for each prompt.
  sampling: {}                          # How samples are drawn in training: training.sampling.KEY=VALUE, as in sample.
  best: valid/nats_per_token            # The logged metric that picks the best checkpoint. max: or min: before it sets the direction.

optim:
  optimizer: muon                       # Muon on the blocks' matrices and AdamW on the rest, or AdamW.
  n_iters: 1800                         # Steps to train for.
  lr: null                              # AdamW's learning rate (default: 0.008 beside Muon, 0.001 alone; less from a width of 768).
  muon_lr: 0.025                        # Muon's learning rate.
  muon_momentum: 0.85                   # Muon's momentum.
  embedding_lr: null                    # The embedding's (default: 0.05 beside Muon, else optim.lr).
  warmup: null                          # Steps of linear warm-up (default: a 20th of n_iters, at most 200).
  decay: linear                         # The shape of the learning rates' decay.
  decay_share: 0.6                      # The last share of the steps that the decay takes up.
  eta_min_ratio: 0.0                    # The final learning rate, as a share of the peak.
  weight_decay: 0.0                     # Decoupled weight decay.
  beta1: 0.8                            # AdamW's β₁.
  beta2: 0.99                           # AdamW's β₂.
  eps: 1.0e-08                          # AdamW's ε.
  grad_clip: 1.0                        # The largest gradient norm. 0 turns clipping off.

logging:
  log_freq: 10                          # Steps between lines of metrics.jsonl.
  enable_wandb: false                   # Also log to Weights & Biases.
  entity: null                          # The wandb entity.
  project: jumpflow                     # The wandb project.
  group: null                           # The wandb group.

# trust_code: false                     # Run the Python code that is stored with the model. Read it first.
# added: {}                             # Keys of your own, from +NAME=VALUE. They are only stored.

rl:
  reward: null                          # The function that reinforcement learning raises.
