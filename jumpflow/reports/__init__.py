"""Results, laid out for people: as tables, as a model card, and as an HTML page."""
