"""How good a model each searcher finds for a budget, on learning curves that cost nothing."""
