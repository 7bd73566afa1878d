# @package data
train: wikitext2
valid: wikitext2
tokenizer: openai-community/gpt2
corpora:
  wikitext2:
    path: Salesforce/wikitext
    config: wikitext-2-raw-v1
    clean: wikitext
    keep_blank: true
