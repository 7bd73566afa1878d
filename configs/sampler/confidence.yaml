function: jumpflow.flow.samplers.confidence
