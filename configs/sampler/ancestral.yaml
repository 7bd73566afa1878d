function: jumpflow.flow.samplers:ancestral
