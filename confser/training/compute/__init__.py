"""From a batch to an update or a prediction, on threads or ranks."""
