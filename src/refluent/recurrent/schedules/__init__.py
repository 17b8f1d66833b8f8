"""The ways of running a recurrence."""
