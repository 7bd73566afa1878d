length: 1024
hidden_size: 768
n_blocks: 12
n_heads: 12
