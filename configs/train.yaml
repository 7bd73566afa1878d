# Every key and its default is declared in jumpflow/config/. A group is a bundle of overrides; later ones win.
defaults:
  - _self_
  - experiment: null
  - corpus: null
  - model: null
