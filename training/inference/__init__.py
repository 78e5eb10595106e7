"""Uses a trained model: loading, generating and predicting."""
