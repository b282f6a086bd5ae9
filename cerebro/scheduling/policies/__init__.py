"""The searchers' decisions: which trial to create or extend next."""
