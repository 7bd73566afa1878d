"""Measuring a model: likelihood bounds, the quality of samples, and pages and plots that show the results."""
