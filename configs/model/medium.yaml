length: 1024
hidden_size: 1024
n_blocks: 24
n_heads: 16
