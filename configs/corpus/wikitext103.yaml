# @package data
train: wikitext103
valid: wikitext103
tokenizer: openai-community/gpt2
corpora:
  wikitext103:
    path: Salesforce/wikitext
    config: wikitext-103-raw-v1
    clean: wikitext
    keep_blank: true
