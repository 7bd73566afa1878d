function: jumpflow.flow.samplers:margin
end_first: true
