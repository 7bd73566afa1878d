function: jumpflow.flow.samplers:autoregressive
