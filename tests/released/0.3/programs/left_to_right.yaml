function: left_to_right.py:left_to_right
options: {stride: 1}
end_first: true
