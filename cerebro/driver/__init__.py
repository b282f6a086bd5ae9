"""The one loop that does I/O: hear from the workers, journal, and carry out the instructions."""
