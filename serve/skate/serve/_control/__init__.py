"""The controller: what should run, and the work of making it so."""
