"""Running compiled chains from the host. docs/architecture.md follows a run through it."""
