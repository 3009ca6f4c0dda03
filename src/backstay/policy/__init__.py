"""Pure decisions: facts and `now` go in, a decision comes out. No I/O and no clock."""
