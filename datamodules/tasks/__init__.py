"""Each task's data module, spec and objective. A task with its own cutting keeps that in a file without torch."""
