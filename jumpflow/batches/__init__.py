"""From stored tokens to the sequences that a model is trained and scored on."""
