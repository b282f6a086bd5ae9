"""Reading Hugging Face's data sets, without importing their library."""
