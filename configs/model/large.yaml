length: 1024
hidden_size: 1280
n_blocks: 36
n_heads: 20
