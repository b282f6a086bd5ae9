"""Workers and tables on Spark."""
