length: 128
hidden_size: 128
n_blocks: 2
n_heads: 4
