"""`cerebro serve`: a REST API and a dashboard over the journals of one store."""
