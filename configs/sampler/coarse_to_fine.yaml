function: jumpflow.flow.samplers:coarse_to_fine
