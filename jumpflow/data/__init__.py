"""From users' files to batches: corpora are read as documents, tokenized into cached stores, and cut into rows."""
