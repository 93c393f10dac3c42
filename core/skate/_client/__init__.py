"""The part of the runtime inside every driver and worker: refs, submit, get and wait."""
