"""From stored tokens to the rows that a model is trained and scored on."""
