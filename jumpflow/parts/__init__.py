"""From the names in a config to a path, an objective, a network and a sampler, be they ours or a user's."""
