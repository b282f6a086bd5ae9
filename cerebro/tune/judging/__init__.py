"""How sure a result is: intervals, comparisons, and what is said of a winner."""
