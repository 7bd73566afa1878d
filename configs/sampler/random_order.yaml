function: jumpflow.flow.samplers.random_order
sources: [mask]
