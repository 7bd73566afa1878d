function: jumpflow.flow.samplers.spread
sources: [mask]
