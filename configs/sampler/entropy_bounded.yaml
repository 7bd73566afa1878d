function: jumpflow.flow.samplers.entropy_bounded
