function: left_to_right.py:left_to_right
sources: [mask]
options: {stride: 1}
