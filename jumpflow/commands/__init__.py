"""One module for each command. Each imports its heavy parts inside `run`, once its config has been checked."""
