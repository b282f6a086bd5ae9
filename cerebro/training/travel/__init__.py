"""Carrying all that a trial reaches from one build of it to another, in any framework."""
