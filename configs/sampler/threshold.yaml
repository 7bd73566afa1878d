function: jumpflow.flow.samplers:threshold
end_first: true
