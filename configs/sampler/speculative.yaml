function: jumpflow.flow.samplers:speculative
