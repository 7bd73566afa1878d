function: jumpflow.flow.samplers:confidence
end_first: true
