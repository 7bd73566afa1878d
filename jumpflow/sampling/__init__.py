"""From prompts and options to text, and watching that happen."""
