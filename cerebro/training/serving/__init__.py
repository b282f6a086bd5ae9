"""Using a trained model: loading its members, and making the forms that leave the store."""
