"""Taking up a stored search, once it is known to be the same one."""
