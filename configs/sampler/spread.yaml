function: jumpflow.flow.samplers:spread
