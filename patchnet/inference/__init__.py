"""Using a fitted model: prediction, embeddings, explanations and export. Nothing here imports Lightning."""
