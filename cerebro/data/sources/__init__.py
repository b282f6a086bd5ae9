"""A user's table, in any form, as rows to prepare."""
