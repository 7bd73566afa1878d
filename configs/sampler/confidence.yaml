function: jumpflow.flow.samplers.confidence
sources: [mask]
