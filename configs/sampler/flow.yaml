function: jumpflow.flow.samplers:flow
