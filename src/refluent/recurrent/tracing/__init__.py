"""Recording what one step of a cell does, and knowing when the record has gone stale."""
