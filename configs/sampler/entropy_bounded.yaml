function: jumpflow.flow.samplers:entropy_bounded
end_first: true
