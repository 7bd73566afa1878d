"""The names of the built-in parts. Adding one takes a file of its own and a line here.

Each stands for `package.module:NAME`, which is resolved just as a user's is. Samplers are named in configs/sampler/.
"""

PATHS = {
    "mixture": "jumpflow.flow.paths.mixture:MixturePath",
    "metric": "jumpflow.flow.paths.metric:metric_path",
    "edit": "jumpflow.flow.paths.edit:EditPath",
}
SOURCES = {
    "mask": "jumpflow.flow.paths.mixture:MaskSource",
    "uniform": "jumpflow.flow.paths.tokens:TokenSource.uniform",
    "unigram": "jumpflow.flow.paths.tokens:TokenSource.unigram",
    "hybrid": "jumpflow.flow.paths.hybrid:HybridSource",
}
SCHEDULES = {
    "polynomial": "jumpflow.flow.schedules:Polynomial",
    "cosine": "jumpflow.flow.schedules:Cosine",
    "sine_squared": "jumpflow.flow.schedules:SineSquared",
}
OBJECTIVES = {
    "cross_entropy": "jumpflow.flow.losses:cross_entropy",
    "generalized_kl": "jumpflow.flow.objectives.objective:GeneralizedKL",
    "elbo": "jumpflow.flow.objectives.objective:Elbo",
    "distillation": "jumpflow.flow.objectives.distillation:Distillation",
    "drafting": "jumpflow.flow.objectives.drafting:Drafting",
    "rl": "jumpflow.flow.objectives.reinforcement:Reinforcement",
}
NETWORKS = {
    "transformer": "jumpflow.model.transformer:Transformer",
    "relational": "jumpflow.model.relational:RelationalTransformer",
    "dit": "jumpflow.model.dit:DiT",
    "encoder": "jumpflow.model.encoder:from_config",
    "decoder": "jumpflow.model.decoder:Decoder",
}
STRUCTURES = {
    "text": "",  # a tokenizer has its place
    "table": "jumpflow.structures.table:Table",
    "array": "jumpflow.structures.array:Array",
    "graph": "jumpflow.structures.graph:Graph",
    "molecule": "jumpflow.structures.molecule:Molecule",
}
METRICS = {
    "exact_match": "jumpflow.evaluation.metrics:exact_match",
    "table": "jumpflow.evaluation.table_metrics:table",
    "graph": "jumpflow.evaluation.graph_metrics:graph",
    "molecule": "jumpflow.evaluation.graph_metrics:molecule",
}
# Keys that choose a part just by being set: the key that they choose for, and the name that it gets.
IMPLIED = {
    "flow.distillation_rounds": ("flow.loss_function", "distillation"),
    "rl.reward": ("flow.loss_function", "rl"),
    "data.codebooks": ("data.structure", "array"),
}


def is_users(name: str) -> bool:
    """Whether a part's name has the form FILE.py:NAME or package.module:NAME."""
    location, _, attribute = name.rpartition(":")
    return bool(location) and all(word.isidentifier() for word in attribute.split("."))


def bare_name(name: str) -> str:
    """A part's name without its file or module. A metric's results go by it."""
    return name.rpartition(":")[2]
