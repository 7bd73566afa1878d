"""From users' files to documents: finding, reading, cleaning and holding out."""
