function: jumpflow.flow.samplers:random_order
