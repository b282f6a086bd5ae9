"""The user's builder as something to ship to workers, and to recognise on a later run."""
