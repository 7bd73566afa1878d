# @package data
# It has a test split only, so this preset sets no training data.
valid: lambada
corpora:
  lambada:
    path: EleutherAI/lambada_openai
    valid_split: test
    clean: lambada
