# @package data
train: fineweb-edu
valid: wikitext103
tokenizer: openai-community/gpt2
corpora:
  fineweb-edu:
    path: HuggingFaceFW/fineweb-edu
    config: CC-MAIN-2024-10
