"""From documents to tokens: tokenizers, and the stores that keep their output."""
