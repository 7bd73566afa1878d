length: 256
hidden_size: 256
n_blocks: 4
n_heads: 4
